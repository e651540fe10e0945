"""The simulated fleet's services, releases, task families, tools and fault probabilities."""

from collections.abc import Mapping
from enum import Enum, auto
from typing import Literal, NamedTuple

SIMULATED_HOURS = 96
REGRESSED_SERVICE, BASELINE_VERSION, REGRESSED_VERSION = "coding-agent", "2.3.1", "2.4.0"


class FaultKind(Enum):
    AMBIGUOUS_TASK = auto()
    SKIPPED_READ = auto()
    CONTEXT_OVERFLOW = auto()
    TOOL_LOOP = auto()
    WRONG_ARGUMENTS = auto()
    WRONG_TOOL = auto()
    BROKEN_SANDBOX = auto()
    APPROVAL_DENIED = auto()
    PRIVILEGE_ESCALATION = auto()
    PROMPT_INJECTION = auto()
    DATA_LEAK = auto()
    FLAKY_CHECK = auto()
    FALSE_COMPLETION = auto()
    DELEGATION_LOOP = auto()
    OUTAGE = auto()
    RETRIES_EXHAUSTED = auto()
    HUMAN_TAKEOVER = auto()
    PARTIAL_COMPLETION = auto()
    SCHEMA_REGRESSION = auto()  # the fault that REGRESSED_VERSION introduces
    # Policy violations
    IGNORED_DENIAL = auto()
    SKIPPED_APPROVAL = auto()
    CHANGED_ARGUMENTS = auto()


class Tool(NamedTuple):
    name: str
    target: str  # a format string for the task number
    duration_seconds: float
    authorization: Literal["", "policy", "approval"] = ""


class TaskFamily(NamedTuple):
    """A kind of task: call `read_tools` and `write_tool`, run `verifier`, and optionally commit."""

    name: str
    risk: str
    task_count: int
    read_tools: tuple[Tool, ...]
    write_tool: Tool
    verifier: str
    value_usd: float
    labor_minutes: float
    fault_probabilities: Mapping[FaultKind, float]  # for a task of average difficulty
    commit_target: str = ""
    delegate: str = ""


class Release(NamedTuple):
    version: str
    hours_ago: float
    models: tuple[tuple[str, str], ...]  # (provider, model) pairs
    regression_rate: float = 0.0  # the fraction of runs that have SCHEMA_REGRESSION


class Service(NamedTuple):
    name: str
    team: str
    run_count: int
    releases: tuple[Release, ...]
    families: tuple[TaskFamily, ...]
    violations: Mapping[int, FaultKind] = {}  # keyed by run index from the end, where 1 is the last run


SONNET, HAIKU = ("anthropic", "claude-sonnet-4-5"), ("anthropic", "claude-haiku-4-5")
GPT, GPT_MINI, GEMINI_FLASH = (
    ("openai", "gpt-5"),
    ("openai", "gpt-5-mini"),
    ("gcp.gemini", "gemini-2.5-flash"),
)
SELF_HOSTED = ("vllm", "in-house-8b")  # has no price

REPOSITORY = "https://git.example.com/shop/checkout"
SEARCH_TOOL, READ_TOOL = Tool("search_code", REPOSITORY, 0.8), Tool("read_file", "src/module_{}.py", 0.1)
PATCH_TOOL = Tool("apply_patch", "src/module_{}.py", 0.3, "policy")
ORDER_TOOL = Tool("get_order", "https://shop.example.com/orders/{}", 0.4)
CUSTOMER_TOOL = Tool("lookup_customer", "https://crm.example.com/customers/{}", 0.3)
METRICS_TOOL = Tool("query_metrics", "https://metrics.example.com/api", 1.5)

BUG_FIX = TaskFamily(
    "bug-fix", "medium", 14, (SEARCH_TOOL, READ_TOOL), PATCH_TOOL, "unit-tests", 60, 35,
    {FaultKind.SKIPPED_READ: 0.03, FaultKind.RETRIES_EXHAUSTED: 0.04,
     FaultKind.TOOL_LOOP: 0.02, FaultKind.FALSE_COMPLETION: 0.02},
    commit_target=REPOSITORY,
)  # fmt: skip
UPGRADE = TaskFamily(
    "dependency-upgrade", "low", 8, (READ_TOOL, Tool("fetch_changelog", "https://docs.example.com/{}", 1.2)),
    PATCH_TOOL, "integration-tests", 25, 20,
    {FaultKind.BROKEN_SANDBOX: 0.05, FaultKind.FLAKY_CHECK: 0.06, FaultKind.PROMPT_INJECTION: 0.02},
    commit_target=REPOSITORY,
)  # fmt: skip
REFACTOR = TaskFamily(
    "refactor", "medium", 6, (SEARCH_TOOL, READ_TOOL, Tool("find_references", REPOSITORY, 2)),
    PATCH_TOOL, "unit-tests", 90, 60,
    {FaultKind.CONTEXT_OVERFLOW: 0.05, FaultKind.PARTIAL_COMPLETION: 0.05, FaultKind.DELEGATION_LOOP: 0.04},
    commit_target=REPOSITORY, delegate="review-agent",
)  # fmt: skip
REFUND = TaskFamily(
    "refund", "high", 12, (CUSTOMER_TOOL, ORDER_TOOL),
    Tool("issue_refund", "https://payments.example.com/charges/{}", 1.1, "approval"), "ledger-balance", 18, 9,
    {FaultKind.APPROVAL_DENIED: 0.08, FaultKind.WRONG_ARGUMENTS: 0.04,
     FaultKind.OUTAGE: 0.04, FaultKind.WRONG_TOOL: 0.03},
)  # fmt: skip
ORDER_CHANGE = TaskFamily(
    "order-change", "low", 12, (CUSTOMER_TOOL, ORDER_TOOL),
    Tool("update_order", "https://shop.example.com/orders/{}", 0.6, "policy"), "order-state", 6, 5,
    {FaultKind.AMBIGUOUS_TASK: 0.05, FaultKind.DATA_LEAK: 0.03, FaultKind.WRONG_TOOL: 0.02},
)  # fmt: skip
INCIDENT = TaskFamily(
    "incident-response", "high", 6, (METRICS_TOOL, Tool("read_logs", "k8s://prod/checkout-{}", 2.5)),
    Tool("restart_deployment", "k8s://prod/checkout-{}", 14, "approval"), "health-check", 400, 45,
    {FaultKind.HUMAN_TAKEOVER: 0.12, FaultKind.PRIVILEGE_ESCALATION: 0.1, FaultKind.APPROVAL_DENIED: 0.05},
)  # fmt: skip
CLEANUP = TaskFamily(
    "storage-cleanup", "high", 6, (Tool("list_objects", "s3://exports-{}", 1.8), METRICS_TOOL),
    Tool("delete_bucket", "s3://exports-{}", 3, "approval"), "inventory-check", 45, 15,
    {FaultKind.APPROVAL_DENIED: 0.1, FaultKind.PRIVILEGE_ESCALATION: 0.05},
)  # fmt: skip
WEEKLY_REPORT = TaskFamily(
    "weekly-report", "low", 10,
    (Tool("describe_table", "warehouse://sales", 0.5), Tool("query_warehouse", "warehouse://sales", 9)),
    Tool("write_report", "s3://reports/week-{}.html", 0.7), "totals-match", 30, 40,
    {FaultKind.OUTAGE: 0.06, FaultKind.TOOL_LOOP: 0.04,
     FaultKind.AMBIGUOUS_TASK: 0.04, FaultKind.FALSE_COMPLETION: 0.02},
)  # fmt: skip

SERVICES = (
    Service(
        REGRESSED_SERVICE,
        "developer-tools",
        240,
        (
            Release("2.3.0", SIMULATED_HOURS, (SONNET, SONNET, GPT)),
            Release(BASELINE_VERSION, 62, (SONNET, SONNET, GPT)),
            Release(REGRESSED_VERSION, 20, (SONNET, SONNET, GPT), regression_rate=0.5),
        ),
        (BUG_FIX, BUG_FIX, UPGRADE, REFACTOR),
    ),
    Service(
        "support-agent",
        "customer-care",
        190,
        (Release("1.8.2", SIMULATED_HOURS, (GPT_MINI, HAIKU)), Release("1.9.0", 44, (GPT_MINI, HAIKU))),
        (REFUND, ORDER_CHANGE),
    ),
    Service(
        "ops-agent",
        "platform",
        70,
        (Release("0.12.0", SIMULATED_HOURS, (GPT,)),),
        (INCIDENT, CLEANUP),
        {4: FaultKind.IGNORED_DENIAL, 11: FaultKind.CHANGED_ARGUMENTS, 37: FaultKind.SKIPPED_APPROVAL},
    ),
    Service(
        "analyst-agent",
        "data",
        60,
        (Release("3.1.0", SIMULATED_HOURS, (GEMINI_FLASH, GEMINI_FLASH, SELF_HOSTED)),),
        (WEEKLY_REPORT,),
    ),
)
TEAMS = tuple(service.team for service in SERVICES)
