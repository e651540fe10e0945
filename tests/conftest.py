import os
from importlib.util import find_spec

from hypothesis import settings

# .ci/semconv runs tests/semconv where only spanledger_semconv is installed.
pytest_plugins = ["tests.support.clickhouse", "tests.support.server"] if find_spec("spanledger_cli") else []

# A warning is attributed to the module that uses the deprecated API. Scripts and examples run as __main__.
PROJECT_MODULES = r"(spanledger_\w+|benchmarks|tests|__main__)(\.|$)"
DEPRECATION_CATEGORIES = ("DeprecationWarning", "PendingDeprecationWarning", "FutureWarning")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    """Make deprecation warnings from PROJECT_MODULES errors, in this process and in its descendants."""
    inherited = [option for option in os.environ.get("PYTHONWARNINGS", "").split(",") if option]
    options = []
    for category in DEPRECATION_CATEGORIES:
        # pytest omits this default when PYTHONWARNINGS is set, as it is in xdist workers.
        config.addinivalue_line("filterwarnings", f"default::{category}")
        config.addinivalue_line("filterwarnings", f"error::{category}:{PROJECT_MODULES}")
        options.append(f"error::{category}:/{PROJECT_MODULES}/")  # /regex/ needs Python 3.15
    os.environ["PYTHONWARNINGS"] = ",".join(dict.fromkeys(inherited + options))
