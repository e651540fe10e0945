"""CrewAI, through OpenInference. Its spans are named after methods, such as `support._execute_core`.

A call that a hook blocked has no span. conventions/approvals.py reads it from the next model call.
"""

import re

from spanledger_collector.dialects import keys
from spanledger_collector.dialects.builder import ObservationBuilder
from spanledger_collector.dialects.conventions import openinference
from spanledger_collector.dialects.dialect import Dialect
from spanledger_collector.observations import Observation
from spanledger_collector.records import TelemetryRecord

_GENERATED_NAME = re.compile(r"(?:Crew|Flow)_[0-9a-f-]{36}")  # differs in every run


def _read_agent_span(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    """The agent is the role, which also starts the span's name. The rest of that name may be the task."""
    name = record.name.partition(".")[0]
    return [openinference.build_run_end(builder, record, "" if _GENERATED_NAME.fullmatch(name) else name)]


def _read_crew_span(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    """Read the `kickoff` of a crew or flow, even below an application's span, and ignore a flow's steps."""
    is_kickoff = record.name.endswith((".kickoff", ".kickoff_async", ".akickoff"))
    return _read_agent_span(builder, record) if is_kickoff or not record.parent_span_id else []


DIALECT = Dialect(
    name="crewai",
    scope=r"openinference\.instrumentation\.crewai",
    safe_keys={"graph.node.id": keys.AGENT, **dict.fromkeys(("crew_id", "crew_key", "task_id", "task_key"))},
    spans={openinference.SPAN_KIND_KEY: {"AGENT": _read_agent_span, "CHAIN": _read_crew_span}},
)
