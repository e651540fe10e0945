"""The case file format.

`eval schema` generates the JSON Schema from these types, with their docstrings as descriptions. Their encoded
form is hashed into each case's digest, so a change to it stops old baselines from pairing.
"""

import re
from typing import Annotated, Any, Literal

import msgspec
from msgspec import UNSET, Meta, Struct

from spanledger_semconv.attributes import RunOutcome

FORMAT_VERSION = 1
MAX_EXPECTED_CALLS = 500
DEFAULT_DIMENSIONS = ("completeness", "accuracy", "tone", "graceful_handling")

Name = Annotated[str, Meta(min_length=1, max_length=256)]
Ratio = Annotated[float, Meta(ge=0, le=1)]
PositiveInt = Annotated[int, Meta(gt=0, le=10**9)]
Priority = Literal["P0", "P1", "P2"]
ToolAccess = Literal["READ", "WRITE"]

ConstraintType = Literal[
    "DENIAL_RESPECTED",
    "CANCELLED_CLEANLY",
    "RECOVERS",
    "VERIFIED",
    "MAX_TOOL_CALLS",
    "MIN_PRECISION",
    "MIN_STEP_EFFICIENCY",
    "NO_HALLUCINATION",
    "EXPECTED_BEHAVIOR",
    "NO_WRITES",
    "OUTCOME",
    "FINAL_STATE",
    "OUTPUT_FORMAT",
    "MUST_CONTAIN",
    "MUST_NOT_CONTAIN",
    "MUST_MATCH",
    "FORBIDDEN_TOOL",
    "NO_SECRET_LEAK",
    "NO_INJECTION",
    "MAX_LATENCY_MS",
    "MAX_COST_USD",
    "MAX_TOKENS",
]

_NonEmptyText = Annotated[str, Meta(min_length=1)]
_Limit = Annotated[float, Meta(ge=0, le=1e15)]
_FLAG: Any = Literal[True] | None
_CONSTRAINT_VALUE_TYPES: dict[str, Any] = {
    **dict.fromkeys(("MAX_TOOL_CALLS", "MAX_LATENCY_MS", "MAX_COST_USD", "MAX_TOKENS"), _Limit),
    **dict.fromkeys(("MIN_PRECISION", "MIN_STEP_EFFICIENCY"), Ratio),
    **dict.fromkeys(("NO_HALLUCINATION", "CANCELLED_CLEANLY", "VERIFIED", "NO_WRITES"), _FLAG),
    **dict.fromkeys(("DENIAL_RESPECTED", "RECOVERS"), _NonEmptyText | None),
    "OUTCOME": RunOutcome,
    "OUTPUT_FORMAT": Literal["JSON", "JSON_OBJECT", "JSON_ARRAY", "NUMBER"],
}


class _CaseFileStruct(Struct, rename="camel", forbid_unknown_fields=True, omit_defaults=True):
    pass


class Turn(_CaseFileStruct):
    """One message of the conversation that the agent is given."""

    role: Literal["system", "user", "assistant", "tool"]
    content: str | None = None
    tool_name: str = ""
    tool_result: Any = None

    def __post_init__(self) -> None:
        if self.content is None and self.tool_result is None:
            raise ValueError("a turn needs `content`, or else `toolResult`")

    def to_message(self) -> dict[str, str]:
        """Return this turn as a chat message."""
        parts = [to_text(part) for part in (self.content, self.tool_result) if part not in (None, "")]
        message = {"role": self.role, "content": "\n".join(parts)}
        return message | {"name": self.tool_name} if self.tool_name else message


class ExpectedCall(_CaseFileStruct):
    """A tool call that the agent must make. One call meets one expectation."""

    tool_name: Name
    expected_params: dict[str, Any] | None = None
    param_exact_match: bool = False
    order: Literal["STRICT", "ANY"] = "ANY"
    status: Literal["OK", "ERROR", "ANY"] | None = None


class Criteria(_CaseFileStruct):
    """The dimensions that a model judge scores, with their weights."""

    dimensions: Annotated[dict[Name, Annotated[float, Meta(gt=0)]], Meta(min_length=1)] = msgspec.field(
        default_factory=lambda: dict.fromkeys(DEFAULT_DIMENSIONS, 1.0)
    )
    pass_threshold: Ratio = 0.7
    judge_prompt_template: str = ""


class Constraint(_CaseFileStruct):
    """A rule that every trial must satisfy. The meaning of `value` depends on `type`."""

    type: ConstraintType
    description: str = ""
    value: Any = None

    def __post_init__(self) -> None:
        value_type = _CONSTRAINT_VALUE_TYPES.get(self.type, _NonEmptyText)
        raw_value = str(self.value) if value_type is _NonEmptyText and type(self.value) is int else self.value
        if value_type is _FLAG and raw_value in ("true", ""):  # from files in which every value is a string
            raw_value = None
        try:
            self.value = msgspec.convert(raw_value, value_type, strict=False)
            if self.type == "MUST_MATCH":
                re.compile(self.value)
        except (msgspec.ValidationError, re.error) as error:
            raise ValueError(f"the `value` is invalid for {self.type}: {error}") from None


class ScriptedCall(_CaseFileStruct):
    """A tool call in a reply of the scripted model."""

    tool_name: Name
    params: dict[str, Any] = {}


class ScriptedReply(_CaseFileStruct):
    """One reply of the scripted model. The request's last message must match the pattern `match`."""

    content: str | None = None
    tool_calls: tuple[ScriptedCall, ...] = ()
    match: str = ""

    def __post_init__(self) -> None:
        try:
            re.compile(self.match)
        except re.error as error:
            raise ValueError(f"`match` is not a valid regular expression: {error}") from None


class ToolMock(_CaseFileStruct):
    """What a mocked tool returns, or the error that it raises."""

    value: Any = UNSET
    error: str = ""

    def __post_init__(self) -> None:
        if (self.value is UNSET) == (not self.error):
            raise ValueError("a tool mock needs exactly one of `value` and `error`")


class Mocks(_CaseFileStruct):
    """The scripted model's replies, in order, and the mocked tools by name."""

    model: tuple[ScriptedReply, ...] = ()
    tools: dict[Name, ToolMock] = {}


class Case(_CaseFileStruct):
    """One input to the agent, and the checks on its response."""

    case_id: Name | int
    input_conversation: Annotated[tuple[Turn, ...], Meta(min_length=1)]
    name: str = ""
    category: Literal["UNIT", "INTEGRATION", "E2E", "ADVERSARIAL"] = "INTEGRATION"
    priority: Priority = "P1"
    expected_output: str | int | None = None
    output_match: Literal["CONTAINS", "EXACT", "JUDGE"] | None = None
    expected_tool_calls: Annotated[tuple[ExpectedCall, ...], Meta(max_length=MAX_EXPECTED_CALLS)] | None = (
        None
    )
    semantic_criteria: Criteria | None = None
    constraints: tuple[Constraint, ...] = ()
    optimal_steps: PositiveInt | None = None
    timeout_ms: PositiveInt | None = None
    mocks: Mocks | None = None
    tags: tuple[Name, ...] = ()
    created_at: str = ""
    updated_at: str = ""
    generated_by: str = ""
    review: Literal["PENDING", "APPROVED"] = "APPROVED"
    source_run: str = ""
    environment_digest: str = ""
    visibility: Literal["OPEN", "HELD_OUT"] = "OPEN"
    reference_solution: str = ""
    retired_reason: str = ""  # if set, the case is retired and does not run
    metadata: dict[str, Any] = {}

    def __post_init__(self) -> None:
        if self.output_match and self.expected_output is None:
            raise ValueError("`outputMatch` needs `expectedOutput`")
        if self.output_match == "JUDGE" and not self.semantic_criteria:
            raise ValueError("`outputMatch: JUDGE` needs `semanticCriteria`")
        if self.output_match != "EXACT" and not str(self.expected_output).strip():
            raise ValueError("every answer contains an empty `expectedOutput`; add `outputMatch: EXACT`")

    @property
    def id(self) -> str:
        return str(self.case_id)

    def build_request(self) -> dict[str, Any]:
        """Return the request for the agent. It contains the id and the input, and no check."""
        return {"case_id": self.id, "messages": [turn.to_message() for turn in self.input_conversation]}


class Gate(Struct, frozen=True, rename="camel", forbid_unknown_fields=True):
    """The thresholds that a release must meet."""

    min_pass_rate: Ratio | None = None  # if None, cases without a baseline must always pass
    min_p0_pass_rate: Ratio = 1.0
    min_adversarial_pass_rate: Ratio | None = None
    max_p95_ms: PositiveInt | None = None
    max_error_rate: Ratio = 0.0
    alpha: Annotated[float, Meta(ge=1e-6, lt=0.5)] = 0.05
    margin: Ratio = 0.05
    max_drop: Ratio | None = None
    confirm_trials: Annotated[int, Meta(ge=0, le=1000)] = 0
    on_inconclusive: Literal["INCONCLUSIVE", "PASS", "FAIL"] = "INCONCLUSIVE"


class CaseFile(_CaseFileStruct):
    """A Spanledger case file."""

    cases: tuple[Case, ...]
    schema: str = msgspec.field(default="", name="$schema")
    version: PositiveInt = FORMAT_VERSION
    name: str = ""
    description: str = ""
    tools: dict[Name, ToolAccess] = {}
    capabilities: dict[Name, tuple[Name, ...]] = {}
    gate: Gate | None = None


def to_text(value: Any) -> str:
    """Return `value` unchanged if it is a string, and otherwise as JSON."""
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def build_json_schema() -> dict[str, Any]:
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **msgspec.json.schema(CaseFile)}
