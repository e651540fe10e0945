"""Which run a record belongs to, as far as ids alone decide it.

A record names a run by its declared run id, else by its session id. Within a trace, declared run ids outrank
session ids, and a trace in which no record names a run is a run of its own. evidence/joining/membership.py
completes the rule for a trace that several runs share. An id on a record that is not an audit event reaches
the log as a `run.link` event, which names the run of a trace whose other events name none.

Two places cannot call this module, and tests/end_to_end/test_rule_equivalence.py checks them against it:
model/run_tags.py, which sees only the blinded tags of leaves, and the SQL over the table `trace_runs`.
"""

from collections.abc import Iterable

from spanledger_audit.events import Facts

# A run or session id that a record names, and whether it is a declared run id.
type RunName = tuple[str, bool]

RUN_LINK_TYPE = "run.link"
TRACE_CONTEXT_DIALECT = (
    "trace-context"  # `Facts.dialect` of a link, and of the `run.end` of a plain root span
)


def build_run_link(trace_id: str, run_name: RunName, event_id: str, time: int) -> Facts:
    """Return the event which records that some record of `trace_id` has `run_name`."""
    run_id, is_declared = run_name
    facts = Facts(RUN_LINK_TYPE, "inferred", event_id, time, dialect=TRACE_CONTEXT_DIALECT, trace_id=trace_id)
    facts.run_id, facts.session_id = (run_id, "") if is_declared else ("", run_id)
    return facts


def is_plain_root(facts: Facts) -> bool:
    """Return whether `facts` is a root span that is an event only because agent activity lies below it."""
    return facts.dialect == TRACE_CONTEXT_DIALECT and facts.type == "run.end"


def get_named_run_id(facts: Facts) -> str:
    """Return the declared run id in `facts`, else its session id, else an empty string."""
    return facts.run_id or facts.session_id


def select_trace_runs(run_names: Iterable[RunName]) -> set[str]:
    """Return the ids of a trace's runs, given the `run_names` on its records. Empty ids are ignored."""
    declared_ids: set[str] = set()
    session_ids: set[str] = set()
    for run_id, is_declared in run_names:
        if run_id:
            (declared_ids if is_declared else session_ids).add(run_id)
    return declared_ids or session_ids
