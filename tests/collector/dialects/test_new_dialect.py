"""Adding a framework as the docstring of `spanledger_collector.dialects` describes."""

import re
import textwrap
from functools import partial
from pathlib import Path

from spanledger_collector import dialects
from spanledger_collector.dialects import frameworks
from spanledger_collector.dialects.conventions import CONVENTIONS
from spanledger_collector.privacy.keys import KeyPolicy, KeyTreatment
from spanledger_collector.privacy.settings import PrivacySettings
from tests.support import dialects as dialect_helpers


def test_docstring_example_is_discovered_and_passes_its_test(tmp_path, monkeypatch):
    code_blocks = re.findall(r":\n\n((?:    .*\n|\n)+)", dialects.__doc__)
    module_source, test_source = map(textwrap.dedent, code_blocks)
    (tmp_path / "acme.py").write_text(module_source)
    search_path = [*frameworks.__path__, str(tmp_path)]
    monkeypatch.setattr(frameworks, "__path__", search_path)

    # Run the package's discovery again in a separate namespace, so that other tests keep the real FRAMEWORKS.
    discovered = {"__name__": frameworks.__name__, "__path__": search_path}
    exec(Path(frameworks.__file__).read_text(), discovered)
    reader_factory = partial(dialects.TelemetryReader, dialects=discovered["FRAMEWORKS"])
    monkeypatch.setattr(dialect_helpers, "TelemetryReader", reader_factory)

    namespace = dict(vars(dialect_helpers))
    exec(test_source, namespace)
    namespace["test_acme_blocked_call_is_not_an_effect"]()


def test_safe_keys_store_no_identity_without_pseudonym():
    policy = KeyPolicy(PrivacySettings(), {})
    unprotected_keys = [
        key
        for dialect in (*frameworks.FRAMEWORKS, *CONVENTIONS)
        for key, standard_key in dialect.safe_keys.items()
        if standard_key
        and policy.classify_key(standard_key) is KeyTreatment.PSEUDONYMIZE
        and policy.classify_key(key) is not KeyTreatment.PSEUDONYMIZE
    ]
    assert not unprotected_keys, "move these keys from `safe_keys` to `aliases`"


def test_framework_names_are_unique():
    names = [dialect.name for dialect in frameworks.FRAMEWORKS]
    assert len(set(names)) == len(names) > 0
    assert set(names).isdisjoint(dialect.name for dialect in CONVENTIONS)
