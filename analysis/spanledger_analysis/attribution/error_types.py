"""Classification of errors by type and exit code. Error messages are content, and are not stored."""

import re
from functools import lru_cache

from spanledger_analysis.attribution.model import FailureClass
from spanledger_audit.events import Facts
from spanledger_audit.evidence import Effect

# Matched against the type in lower case without punctuation. The first match wins.
_PATTERNS = {
    FailureClass.TOOL_SELECTION: "toolnotfound|unknowntool|nosuchtool|toolnotregistered|methodnotfound"
    "|^32601$",
    FailureClass.CONTEXT_SELECTION: "contextlength|contextwindow|prompttoolong|contextoverflow",
    FailureClass.REASONING_PLANNING: "maxturns|maxiterations|maxsteps|graphrecursion|usagelimitexceeded"
    "|loopdetected",
    FailureClass.MODEL_CAPABILITY: "modelbehavior|outputparser|invalidtool(input|param|arg)|maxtokens"
    "|^32602$",
    FailureClass.PERMISSION: "permission|forbidden|unauthori[sz]ed|unauthenticated|authentication|denied"
    "|guardrail|policyviolation|eacces|^eperm$|^(http)?40[13]$",
    FailureClass.EXTERNAL_DEPENDENCY: "timeout|timedout|deadlineexceeded|connect|ratelimit|toomanyrequests"
    "|throttl|overloaded|unavailable|badgateway|internalserver|resourceexhausted|econn|gaierror|^enotfound$"
    r"|unknownhost|sslerror|^(http)?(408|429|5\d\d)$",
    FailureClass.ENVIRONMENT: "modulenotfound|importerror|commandnotfound|filenotfound|enoent|memoryerror"
    "|outofmemory|oomkilled|nospace|enospc|diskfull|sandbox|readonlyfilesystem",
    FailureClass.TOOL_EXECUTION: r"validation|invalidargument|badrequest|notfound|conflict|^(http)?4\d\d$",
}
_COMPILED_PATTERNS = [(re.compile(pattern), failure_class) for failure_class, pattern in _PATTERNS.items()]
_CLASSES_BY_EXIT_CODE = {
    124: FailureClass.EXTERNAL_DEPENDENCY,  # timed out under timeout(1)
    126: FailureClass.ENVIRONMENT,  # not executable
    127: FailureClass.ENVIRONMENT,  # command not found
    137: FailureClass.ENVIRONMENT,  # SIGKILL, usually out of memory
}


def classify_error(facts: Facts) -> FailureClass | None:
    """Return the failure class for the error type or exit code in `facts`, or None if neither is known."""
    return _classify_error_type(facts.error_type) or _CLASSES_BY_EXIT_CODE.get(facts.exit_code or 0)


def is_unknown_error(effect: Effect) -> bool:
    """Return whether `effect` failed with neither a recognized error type nor an exit code."""
    return effect.status == "error" and not effect.facts.exit_code and not classify_error(effect.facts)


@lru_cache(4096)
def _classify_error_type(error_type: str) -> FailureClass | None:
    # The digest that replaces an exception's message could match a pattern by chance.
    normalized_type = re.sub(r"\[text:\w+\]|[^a-z0-9]", "", error_type.lower())
    return next(
        (failure_class for pattern, failure_class in _COMPILED_PATTERNS if pattern.search(normalized_type)),
        None,
    )
