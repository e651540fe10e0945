"""Checks every branch of the templates statically, since mypy does not read them.

A variable name has the same type in all templates. To use an attribute of a new variable, add its name to
VARIABLE_TYPES.
"""

import inspect
import typing
from functools import cached_property
from types import UnionType

import pytest
from jinja2 import nodes
from jinja2.runtime import LoopContext

from spanledger_analysis.alerts.model import AlertStatus
from spanledger_analysis.attribution import model as attribution
from spanledger_analysis.attribution.sampling import Incident
from spanledger_analysis.reports import REPORTS, Column, Selection
from spanledger_analysis.statistics import Interval
from spanledger_audit.verify import Verdict
from spanledger_collector.counters import TenantCounters
from spanledger_collector.dialects import connect
from spanledger_collector.services import ServiceProblem
from spanledger_evals.curation import health, state, steps
from spanledger_evals.results import model as eval_results
from spanledger_evals.results.recorded import RecordedCase, RecordedResult
from spanledger_server.console.charts import Chart, ChartColumn
from spanledger_server.console.evidence_chain import EvidenceItem
from spanledger_server.console.page_context import MenuItem, PageContext
from spanledger_server.console.rendering import ENVIRONMENT
from spanledger_server.console.tables import ReportTable
from spanledger_server.console.time_range import TimeRange
from spanledger_server.console.waterfall import SpanBar, Waterfall
from spanledger_server.operations import case_sets, evals, releases, retention, retirements, spans, status
from spanledger_server.results import evidence
from spanledger_server.results.lifecycle import WitnessStatus
from spanledger_storage.delete.retention import RowRetentionPolicy


def list_column_names(*report_names):
    """Return the keys that a row of these reports can have."""
    return frozenset(
        name
        for report in map(REPORTS.get, report_names)
        for name in (*report.groups, *(column.name for column in report.get_columns(Selection("tenant"))))
    )


def list_macro_names(template_name):
    return frozenset(dir(ENVIRONMENT.get_template(template_name).module))


# A type is a class, or the set of valid attribute names.
VARIABLE_TYPES = {
    "agent_setup": connect.AgentSetup,
    "agent_setups": dict,
    "alert": AlertStatus,
    "attribution": attribution.Attribution,
    "bar": SpanBar,
    "baseline_case": RecordedCase,
    "baseline_cases": dict,
    "breakdowns": frozenset({"families", "tools", "tasks"}),
    "candidate": state.Candidate,
    "case": RecordedCase,
    "case_set": state.CaseSet,
    "cause": attribution.Candidate,
    "change": eval_results.Change,
    "chart": Chart,
    "chart_column": ChartColumn,
    "charts": list_macro_names("charts.html"),
    "check_result": evidence.CheckResult,
    "class_descriptions": dict,
    "cluster": attribution.FailureCluster,
    "column": Column,
    "comparison": eval_results.Comparison,
    "correction": attribution.Correction,
    "counters": TenantCounters,
    "decision_step": evidence.StepRow,
    "default_retention": RowRetentionPolicy,
    "detail": evidence.RunDetail,
    "effect": evidence.EffectRow,
    "evidence_item": EvidenceItem,
    "failure_label": attribution.FailureLabel,
    "finding": evidence.FindingRow,
    "flaky_case": health.FlakyCase,
    "health": health.HealthReport,
    "hold": retention.HoldRow,
    "incident": Incident,
    "instructions": connect.ConnectionInstructions,
    "logged_baseline": evals.LoggedResult,
    "logged_canary": releases.LoggedCanary,
    "logged_result": evals.LoggedResult,
    "loop": LoopContext,
    "maintenance": status.MaintenanceStatus,
    "measures": dict,
    "member": state.SetMember,
    "menu_item": MenuItem,
    "meter_colors": dict,
    "name": str,
    "origin": steps.Collected,
    "page": PageContext,
    "pass_rate": Interval,
    "previous_column": ChartColumn,
    "problem": ServiceProblem,
    "proposal": health.Proposal,
    "result": RecordedResult,
    "retention_periods": frozenset(
        typing.get_args(typing.get_args(typing.get_type_hints(retention.PolicyRow)["periods"])[0])
    ),
    "retirement": retirements.RetirementRow,
    "row": list_column_names(*REPORTS),
    "run": list_column_names("runs"),
    "run_summary": list_column_names("runs"),
    "self": frozenset({"title"}),
    "set_summary": case_sets.CaseSetSummary,
    "snippet": connect.Snippet,
    "span": spans.SpanRow,
    "stage_counts": dict,
    "STATUS_COLORS": dict,
    "step": evidence.StepRow,
    "step_record": state.StepRecord,
    "STEP_TYPE_LABELS": dict,
    "summary": eval_results.Summary,
    "table": ReportTable,
    "tables": list_macro_names("tables.html"),
    "tenant_status": status.TenantStatus,
    "time_range": TimeRange,
    "toggles": dict,
    "totals": list_column_names("overview"),
    "ui": list_macro_names("components.html"),
    "use": state.SetUse,
    "verdict": Verdict,
    "verification_step": evidence.StepRow,
    "waterfall": Waterfall,
    "witness": WitnessStatus,
}


def get_attribute_type(owner_type, name):
    """Return the annotated type of an attribute, or None if it has none. Fails if there is no attribute."""
    if isinstance(owner_type, frozenset):
        assert name in owner_type, f"{name} is not one of {sorted(owner_type)}"
        return None
    owner_class = typing.get_origin(owner_type) or owner_type
    if typing.get_origin(owner_type) and issubclass(owner_class, typing.Mapping):
        return None  # Jinja falls back to a key lookup
    if name in (hints := typing.get_type_hints(owner_class)):
        return hints[name]
    member = inspect.getattr_static(owner_class, name)
    if isinstance(member, property | cached_property) and owner_class is not LoopContext:
        return typing.get_type_hints(getattr(member, "fget", None) or member.func).get("return")
    return None


def infer_types(node):
    """Return the possible types of the expression `node`, leaving out those that cannot be inferred."""
    match node:
        case nodes.Name(name=name):
            if name.endswith("_table"):
                return [ReportTable]
            assert name in VARIABLE_TYPES, f"line {node.lineno}: add {name} to VARIABLE_TYPES"
            return [VARIABLE_TYPES[name]]
        case nodes.Or():
            return infer_types(node.left) + infer_types(node.right)
        case nodes.Getattr():
            types = [get_attribute_type(owner_type, node.attr) for owner_type in infer_types(node.node)]
        case nodes.Getitem(node=nodes.Getattr(attr="rows")):
            return [VARIABLE_TYPES["row"]]
        case nodes.Getitem(node=nodes.Getattr()):
            types = [
                [argument for argument in typing.get_args(container_type) if argument is not ...][-1]
                for container_type in infer_types(node.node)
            ]
        case _:
            return []
    return [
        option
        for annotation in types
        for option in (typing.get_args(annotation) if isinstance(annotation, UnionType) else [annotation])
        if option not in (None, type(None))
    ]


@pytest.mark.parametrize("template_name", ENVIRONMENT.list_templates())
def test_template_uses_only_existing_attributes_and_filters(template_name):
    tree = ENVIRONMENT.parse(ENVIRONMENT.loader.get_source(ENVIRONMENT, template_name)[0])
    for node in tree.find_all(nodes.Getattr):
        infer_types(node)
    assert {node.name for node in tree.find_all(nodes.Filter)} <= set(ENVIRONMENT.filters)


def test_infer_types_rejects_misspelled_nested_attribute():
    tree = ENVIRONMENT.parse("{{ case_set.uses[-1].feedback.verdikt }}")
    with pytest.raises(AttributeError, match="verdikt"):
        infer_types(tree.find(nodes.Getattr))
