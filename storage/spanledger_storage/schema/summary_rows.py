"""Rows that summarize joined runs. docs/queries.md documents each column.

A field's name is its column's name in snake case. Times are nanoseconds, and people are pseudonyms.
"""

from msgspec import Struct, field


class SummaryRow(Struct, array_like=True, gc=False):
    """The fields common to run and tool-call rows. `tenant`, `timestamp` and `key` identify a row."""

    tenant: str
    received: int
    trace_id: str
    run: str
    timestamp: int
    key: int
    duration: int = 0
    revision: int = 0
    digest: int = 0
    deleted: bool = False
    service_name: str = ""
    version: str = ""
    environment: str = ""
    team: str = ""
    actor: str = ""
    agent: str = ""
    model: str = ""
    task_family: str = ""
    task_risk: str = ""
    status: str = ""
    error_type: str = ""


class RunRow(SummaryRow):
    ended: bool = False
    outcome: str = ""
    graded: bool = False
    task_id: str = ""
    repository_size: int | None = None
    trace_ids: tuple[str, ...] = ()

    models: tuple[str, ...] = ()
    context_tokens: int = 0
    model_calls: int = 0
    failed_model_calls: int = 0
    retry_model_calls: int = 0
    unpriced_calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    cost_usd: float | None = None
    retry_cost_usd: float = 0.0

    tool_cost_usd: float | None = None
    tools: tuple[str, ...] = ()
    tool_calls: int = 0
    tool_errors: int = 0
    unknown_tool_errors: int = 0
    retries: int = 0
    restores: int = 0

    critical_path: int = 0
    model_time: int = 0
    tool_time: int = 0
    waiting_time: int = 0

    decisions: int = 0
    approvals: int = 0
    denied_tools: tuple[str, ...] = ()
    concerns: tuple[str, ...] = ()
    taken_over: bool = False
    commits: int = 0
    delegations: int = 0

    verifiers: tuple[str, ...] = ()
    verifier_checks: tuple[int, ...] = ()
    verifier_failures: tuple[int, ...] = ()
    verifier_rechecks: tuple[int, ...] = ()
    verifier_flips: tuple[int, ...] = ()
    false_completion: bool = False

    value_usd: float | None = None
    loss_usd: float | None = None
    labor_saved_minutes: float | None = None
    human_minutes: float | None = None

    findings: tuple[str, ...] = ()
    attributed: bool = False
    failure_class: str = ""
    failure_confidence: float = 0.0
    failure_cluster: str = ""
    failure_title: str = ""


class ToolCallRow(SummaryRow):
    span_id: str = ""
    tool: str = ""
    action: str = ""
    exit_code: int | None = None
    unknown_error: bool = False
    retry: bool = False
    decision: str = ""
    decided_by: str = ""
    approver: str = ""


class DecisionLinkRow(Struct, array_like=True, gc=False):
    """The position in the log `origin` of a decision, or of a record that cites one."""

    tenant: str
    received: int
    trace_id: str
    run: str
    origin: str
    key: int  # a keyed hash of the decision's id
    is_reference: bool = field(name="wanted")  # the record cites the decision, rather than being it
    position: int
