"""A tenant's rules: the evidence that it requires, in addition to the absence of contradictions."""

import posixpath
import re
from collections.abc import Iterable
from fnmatch import translate
from functools import cache
from hashlib import sha256

from msgspec import Struct, json, structs

from spanledger_audit.events import ACTION_SEPARATOR, Facts
from spanledger_common.errors import InvalidInputError

RULES_RECORD_KIND = "rules"  # the kind of the log entry that stores a tenant's rules and their digest


class Rules(Struct, frozen=True, forbid_unknown_fields=True):
    """Each rule lists case-sensitive, shell-style patterns. `matches_patterns` defines where it applies."""

    require_decision: tuple[str, ...] = ()  # effects that need any decision
    require_person: tuple[str, ...] = ()  # effects that need a person's approval
    require_verification: tuple[str, ...] = ()  # commits that need a passing verification
    # Scripts, programs and tools that are assumed to do nothing that a rule matches. A match still applies.
    trusted_commands: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for rule, patterns in structs.asdict(self).items():
            for pattern in patterns:
                if not pattern or pattern != pattern.strip():
                    raise InvalidInputError(
                        f"the pattern {pattern!r} in the rule {rule} is empty or has surrounding whitespace"
                    )

    @property
    def has_requirements(self) -> bool:
        return bool(self.require_decision or self.require_person or self.require_verification)

    def compute_digest(self) -> str:
        """Return the digest that the log records. The order and repetition of patterns do not affect it."""
        rules = {rule: sorted(set(patterns)) for rule, patterns in structs.asdict(self).items() if patterns}
        return "sha256:" + sha256(json.encode(rules, order="sorted")).hexdigest()


def matches_patterns(patterns: tuple[str, ...], facts: Facts) -> bool:
    """Return whether any of `patterns` matches the whole of the tool, the action or a target in `facts`.

    Each command of an action is matched separately, so that a preceding command cannot bypass a rule.
    A path is also matched without its `.` and `..` segments.
    """
    if not patterns:
        return False
    names = (
        facts.tool,
        facts.action,
        *facts.action.split(ACTION_SEPARATOR),
        *facts.targets,
        *facts.unresolved_targets,
        *(posixpath.normpath(target) for target in facts.targets if "./" in target and ":" not in target),
    )
    return matches_any_name(patterns, names)


def matches_any_name(patterns: tuple[str, ...], names: Iterable[str]) -> bool:
    return bool(patterns) and any(map(_compile_patterns(patterns).match, names))


@cache
def _compile_patterns(patterns: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(translate, patterns)))
