"""The audit commands, the reports and the eval harness give the same answers for the same telemetry."""

import json
import os
import tomllib
from collections import Counter
from itertools import chain, permutations

import pytest
from msgspec import convert

from spanledger_evals import Harness, Price
from tests.support import otlp
from tests.support.evals import make_case, make_suite, write_suite
from tests.support.server import LocalInstance, run_spanledger
from tests.support.shared import SHARED_DIRECTORY

SETTINGS = """
[prices."test-*"]
input = 1000
output = 2000
"""
PRICES = convert(tomllib.loads(SETTINGS)["prices"], dict[str, Price])
CALL_COST_USD = 0.12  # of 100 input and 10 output tokens at those prices
CAPTURE_DIRECTORIES = sorted(
    path.parent
    for pattern in ("captures/*/expected.json", "cases/captures/*/expected.json")
    for path in SHARED_DIRECTORY.glob(pattern)
)

RUN_ID = "spanledger.run.id"
SESSION_ID = "gen_ai.conversation.id"
OUTCOME = "spanledger.run.outcome"
COST = "spanledger.cost.usd"
MODEL = "gen_ai.request.model"
FAILED = {"status": {"code": 2}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    instance = LocalInstance(tmp_path_factory.mktemp("consistency"))
    instance.write_settings(f"{SETTINGS}\n[alerts]\nevery_seconds = 86400\n")
    with instance.start_server() as process:
        yield process


def make_agent_span(attributes=None, **fields):
    return otlp.make_span("agent", {"gen_ai.operation.name": "invoke_agent"} | (attributes or {}), **fields)


def get_child_fields(parent):
    """Return the span fields that make a span a child of `parent`."""
    return {"trace_id": parent.trace_id, "parent_span_id": parent.span_id}


def write_spans(directory, *spans):
    path = directory / f"{os.urandom(4).hex()}.traces.pb"
    path.write_bytes(otlp.make_traces(*spans).SerializeToString())
    return path


def send_file(tenant, path):
    response = otlp.post_otlp(
        tenant.server.http,
        path.read_bytes(),
        token=tenant.ingest_token,
        signal=path.name.split(".")[1],
        content_type=otlp.JSON_CONTENT_TYPE if path.suffix == ".json" else otlp.PROTOBUF_CONTENT_TYPE,
    )
    response.raise_for_status()


def query_report(tenant, name, **arguments):
    return tenant.call_operation("report", name=name, **arguments)


def get_model_usage(row):
    """Return the tokens and model cost in a report's `row`, with None for unknown as in the harness."""
    cost_usd = None if row["unpriced_calls"] else row["cost_usd"]
    return row["input_tokens"] + row["output_tokens"] or None, cost_usd


def assert_consistent_answers(tenant, *paths):
    """Send `paths` to `tenant`, compare all answers, and return the harness's traces by run id."""
    for path in paths:
        send_file(tenant, path)
    harness = Harness(make_suite(make_case()), prices=PRICES)
    traces = {trace.run_id: trace for trace in harness.read_traces(paths)}
    audit_runs = {row["run_id"]: row for row in tenant.call_operation("run.list")}
    effects = tenant.call_operation("audit.effects")
    report_runs = {row["run"]: row for row in query_report(tenant, "runs")}
    # With a second dimension, this reads the view `model_calls` instead of the run summaries.
    call_rows = query_report(tenant, "usage", by="run,team")

    assert traces.keys() == audit_runs.keys()
    # A run of model calls alone is in the reports, but has no audit event.
    assert {
        run_id for run_id, row in report_runs.items() if run_id in traces or not row["model_calls"]
    } == set(traces)
    assert {row["run"]: get_model_usage(row) for row in call_rows} == {
        run_id: pytest.approx(get_model_usage(row))
        for run_id, row in report_runs.items()
        if row["model_calls"]
    }
    for run_id, trace in traces.items():
        audit_run, report_run = audit_runs[run_id], report_runs[run_id]
        assert trace.outcome == audit_run["outcome"] == report_run["outcome"]
        assert trace.status == audit_run["status"] == report_run["status"]
        assert len(trace.denials) == audit_run["denials"] == report_run["denials"]
        assert len(trace.calls) == audit_run["effects"] == report_run["tool_calls"]
        assert Counter((call.name, call.status) for call in trace.calls) == Counter(
            (effect["tool"], effect["status"]) for effect in effects if effect["run_id"] == run_id
        )
        assert {finding.partition(":")[0] for finding in trace.findings} == set(report_run["findings"])
        if report_run["model_calls"]:
            cost_usd = trace.cost_usd and trace.cost_usd - trace.tool_cost_usd
            assert (trace.tokens, cost_usd) == pytest.approx(get_model_usage(report_run), abs=1e-6), run_id
        else:
            assert trace.tokens is None
    return traces


@pytest.mark.parametrize("directory", CAPTURE_DIRECTORIES, ids=lambda directory: directory.name)
def test_capture_has_consistent_answers(tenant, directory):
    paths = [path for path in sorted(directory.glob("0*")) if ".metrics." not in path.name]
    assert paths
    assert_consistent_answers(tenant, *paths)


def test_model_call_belongs_to_same_run_everywhere(tenant, tmp_path):
    # In a trace that two runs share, a call follows its ancestors, whether or not it names a session.
    outer = make_agent_span({RUN_ID: "a-outer", SESSION_ID: "shared"})
    inner = make_agent_span({RUN_ID: "b-inner", SESSION_ID: "shared"}, **get_child_fields(outer))
    inner_tool = otlp.make_tool_span("search", **get_child_fields(inner))
    # A declared run id outranks a session id, and an empty one declares nothing.
    declared = make_agent_span({RUN_ID: "declared"})
    # A session that only a model call names is part of its ancestor's run.
    session = make_agent_span({SESSION_ID: "session"})
    # If no audit event of a trace names a run, any other record does.
    unnamed_tool = otlp.make_tool_span("search")
    calls = [
        otlp.make_chat_span(1, 0, **get_child_fields(outer)),
        otlp.make_chat_span(2, 0, **get_child_fields(inner)),
        otlp.make_chat_span(4, 0, **get_child_fields(inner_tool)),
        otlp.make_chat_span(8, 0, {SESSION_ID: "shared"}, **get_child_fields(inner)),
        otlp.make_chat_span(16, 0, {RUN_ID: "", SESSION_ID: "session"}, **get_child_fields(declared)),
        otlp.make_chat_span(32, 0, {SESSION_ID: "subagent"}, **get_child_fields(session)),
        otlp.make_chat_span(64, 0, {RUN_ID: "declared"}, **get_child_fields(unnamed_tool)),
    ]
    # A trace without audit events is part of the run that any of its spans names.
    plain = otlp.make_span("request", {SESSION_ID: "session"}, parent_span_id=b"external")
    calls.append(otlp.make_chat_span(128, 0, **get_child_fields(plain)))
    calls_path = write_spans(tmp_path, *calls)
    send_file(tenant, calls_path)
    query_report(tenant, "runs")  # summarizes the calls before their ancestors arrive
    events_path = write_spans(tmp_path, outer, inner, inner_tool, declared, session, unnamed_tool, plain)

    traces = assert_consistent_answers(tenant, events_path, calls_path)

    assert {run_id: trace.tokens for run_id, trace in traces.items()} == {
        "a-outer": 1,
        "b-inner": 2 + 4 + 8,
        "declared": 16 + 64,
        "session": 32 + 128,
    }


def test_subagent_session_calls_belong_to_caller_run_everywhere(tenant, tmp_path):
    caller = make_agent_span({SESSION_ID: "caller"})
    tool = otlp.make_tool_span("research", **get_child_fields(caller))
    subagent = make_agent_span({SESSION_ID: "a-subagent"}, **get_child_fields(tool))
    caller_call = otlp.make_chat_span(1, 0, {SESSION_ID: "caller"}, **get_child_fields(caller))
    subagent_call = otlp.make_chat_span(2, 0, {SESSION_ID: "a-subagent"}, **get_child_fields(subagent))
    path = write_spans(tmp_path, caller, tool, subagent, caller_call, subagent_call)

    traces = assert_consistent_answers(tenant, path)

    assert {run_id: trace.tokens for run_id, trace in traces.items()} == {"caller": 3}


def test_nested_model_calls_are_counted_and_priced_alike(tenant, tmp_path):
    usage, no_usage = (100, 10), (0, 0)
    scenarios = {  # the tokens and attributes of the parent and of the child, and the child's span fields
        "both have usage": (usage, {}, usage, {}, {}),
        "parent has cost": (usage, {COST: 0.5}, usage, {}, {}),
        "parent has model": (usage, {}, usage, {MODEL: ""}, {}),
        "parent has usage": (usage, {}, no_usage, {}, {}),
        "child has only cost": (usage, {}, no_usage, {COST: 0.5}, {}),
        "child failed": (usage, {}, no_usage, {}, FAILED),
    }
    spans = []
    for run_id, (parent_usage, parent_attributes, child_usage, child_attributes, fields) in scenarios.items():
        agent = make_agent_span({RUN_ID: run_id})
        parent = otlp.make_chat_span(*parent_usage, parent_attributes, **get_child_fields(agent))
        spans += (
            agent,
            parent,
            otlp.make_chat_span(*child_usage, child_attributes, **get_child_fields(parent), **fields),
        )

    traces = assert_consistent_answers(tenant, write_spans(tmp_path, *spans))

    assert {trace.tokens for trace in traces.values()} == {110}
    assert {run_id: trace.cost_usd for run_id, trace in traces.items()} == pytest.approx(
        dict.fromkeys(scenarios, CALL_COST_USD) | {"parent has cost": 0.5}
    )


def test_price_depends_on_settings_and_time_of_call_alike(tenant, tmp_path):
    off_peak_ns = otlp.START_NS + 12 * 3600 * 10**9
    by_time_of_day = {"gen_ai.provider.name": "deepseek", MODEL: "deepseek-v4-flash"}
    scenarios = {
        "configured": ({}, {}),
        "reported": ({COST: 7.0}, {}),
        "listed": ({"gen_ai.provider.name": "openai", MODEL: "gpt-4o"}, {}),
        "unlisted": ({MODEL: "in-house"}, {}),
        "one time": (by_time_of_day, {}),
        "other time": (
            by_time_of_day,
            {"start_time_unix_nano": off_peak_ns, "end_time_unix_nano": off_peak_ns},
        ),
    }
    spans = []
    for run_id, (attributes, fields) in scenarios.items():
        agent = make_agent_span({RUN_ID: run_id})
        spans += agent, otlp.make_chat_span(100_000, 10_000, attributes, **get_child_fields(agent), **fields)
    path = write_spans(tmp_path, *spans)

    costs = {run_id: trace.cost_usd for run_id, trace in assert_consistent_answers(tenant, path).items()}

    assert [costs[run_id] for run_id in ("configured", "reported", "listed", "unlisted")] == pytest.approx(
        [120, 7, 0.35, None]
    )
    assert costs["one time"] != costs["other time"]
    settings_path = tmp_path / "settings.toml"
    settings_path.write_text(SETTINGS)
    suite_path = write_suite(tmp_path, make_case(constraints=[{"type": "MAX_COST_USD", "value": 100}]))
    result = run_spanledger("eval", "score", suite_path, path, "--config", settings_path, "--json", code=1)
    (case,) = json.loads(result.stdout)["cases"]
    assert {trial["run_id"]: trial.get("cost_usd") for trial in case["trials"]} == pytest.approx(costs)


@pytest.mark.parametrize(
    ("source", "expected_cost"), [("data directory", CALL_COST_USD), ("config", 0.11), ("server", None)]
)
def test_eval_score_takes_prices_from_data_directory_unless_overridden(
    ledger, tenant, tmp_path, source, expected_cost
):
    ledger.write_settings(SETTINGS)
    config_path = tmp_path / "settings.toml"
    config_path.write_text(SETTINGS.replace("2000", "1000"))
    options = {
        "data directory": (),
        "config": ("--config", config_path),
        "server": ("--server", tenant.server.console, "--token", tenant.create_token("viewer")),
    }[source]
    agent = make_agent_span({RUN_ID: "run"})
    spans_path = write_spans(tmp_path, agent, otlp.make_chat_span(100, 10, **get_child_fields(agent)))
    suite_path = write_suite(tmp_path, make_case(constraints=[{"type": "MAX_COST_USD", "value": 0.01}]))

    environment = {"SPANLEDGER_DATA_DIR": str(ledger.path)}
    result = run_spanledger(
        "eval", "score", suite_path, spans_path, *options, "--json", code=1, env=environment
    )

    (trial,) = json.loads(result.stdout)["cases"][0]["trials"]
    assert trial.get("cost_usd") == pytest.approx(expected_cost)


def test_audit_and_harness_unwrap_same_arguments(tenant, tmp_path):
    arguments = {"command": "aws s3 rb s3://reports"}
    encodings = {
        "json": json.dumps(arguments),
        "repr": repr(arguments),
        "keywords": json.dumps({"args": [], "kwargs": arguments}),
        "mixed": json.dumps({"args": ["self"], "kwargs": arguments}),
        "inputs": json.dumps({"input_str": "", "inputs": arguments}),
        "input_str": json.dumps({"input_str": json.dumps(arguments), "kwargs": {"color": "green"}}),
    }
    spans = [
        otlp.make_tool_span("bash", {RUN_ID: run_id, "gen_ai.tool.call.arguments": content})
        for run_id, content in encodings.items()
    ]

    traces = assert_consistent_answers(tenant, write_spans(tmp_path, *spans))

    assert {run_id: trace.calls[0].arguments for run_id, trace in traces.items()} == dict.fromkeys(
        encodings, arguments
    ) | {"mixed": arguments | {"*args": ["self"]}}
    assert {
        row["run_id"]: (row["action"], row["targets"]) for row in tenant.call_operation("audit.effects")
    } == (dict.fromkeys(encodings, ("aws s3 rb", ["s3://reports"])))


def test_same_runs_have_failed_everywhere(tenant, tmp_path):
    outcomes = {outcome: outcome for outcome in ("success", "failure", "partial", "escalated")}
    outcomes |= {"false completion": "success", "labeled": "success"}
    spans = []
    for version in ("1", "2"):
        for name, outcome in outcomes.items():
            labels = {"spanledger.task.id": "task", "spanledger.harness.version": version}
            agent = make_agent_span({RUN_ID: f"{name} {version}", OUTCOME: outcome} | labels)
            spans += agent, otlp.make_tool_span("search", **get_child_fields(agent), **FAILED)
            if name == "false completion":
                spans.append(
                    otlp.make_span(
                        "test", {"spanledger.event.type": "verification"}, **get_child_fields(agent), **FAILED
                    )
                )
    traces = assert_consistent_answers(tenant, write_spans(tmp_path, *spans))
    for version in ("1", "2"):
        tenant.run_command("failure", "label", f"labeled {version}", "environment")
    passed_ids = {"success 1", "success 2"}
    pass_rate = pytest.approx(1 / len(outcomes), abs=1e-3)

    failed_ids = traces.keys() - passed_ids
    assert {row["run_id"] for row in tenant.call_operation("failure.list")} == failed_ids
    assert {
        run_id for run_id in traces if tenant.call_operation("failure.show", run=run_id)[0]["failed"]
    } == failed_ids
    assert {row["run"] for row in query_report(tenant, "runs", has="recovery")} == passed_ids
    assert query_report(tenant, "reliability")[0]["pass_at_k"] == pass_rate
    (regression,) = query_report(tenant, "regressions")
    assert (regression["baseline_rate"], regression["rate"]) == (pass_rate, pass_rate)
    (canary,) = tenant.call_operation("canary.check", baseline="1", candidate="2")
    assert canary["baseline_runs"] == canary["candidate_runs"] == [1, len(outcomes)]


def make_request_trace(session_id, *, root_fields=FAILED, start_seconds=0, has_tool=True):
    """Return a 10-second plain root, a plain span with `session_id`, a model call and a tool call."""
    start = otlp.START_NS + start_seconds * 10**9
    inner_times = {"start_time_unix_nano": start + 10**9, "end_time_unix_nano": start + 2 * 10**9}
    root = otlp.make_span(
        "handle request", start_time_unix_nano=start, end_time_unix_nano=start + 10 * 10**9, **root_fields
    )
    inner = otlp.make_span("plan", {"session.id": session_id}, **get_child_fields(root), **inner_times)
    spans = [root, inner, otlp.make_chat_span(100, 10, **get_child_fields(inner), **inner_times)]
    return spans + [otlp.make_tool_span("search", **get_child_fields(inner), **inner_times)] * has_tool


def get_run_endings(tenant):
    """Return each run's state, status and duration in seconds, after comparing the log with the summaries."""
    endings = {
        row["run_id"]: (row["state"], row["status"], row["duration"] / 10**9)
        for row in tenant.call_operation("run.list")
    }
    query = f"SELECT Run, State, Status, Duration FROM runs WHERE Tenant = '{tenant.name}'"
    rows = tenant.server.query_sql(query)
    assert {row["Run"]: (row["State"], row["Status"], row["Duration"] / 10**9) for row in rows} == endings
    return endings


def test_plain_root_and_inner_session_id_apply_in_any_order(tenant, tmp_path):
    orders = list(permutations(range(4)))
    traces = [make_request_trace(f"session-{index}") for index in range(len(orders))]
    paths = [
        write_spans(tmp_path, *(spans[order[step]] for spans, order in zip(traces, orders, strict=True)))
        for step in range(4)
    ]
    paths.append(write_spans(tmp_path, *make_request_trace("one request")))
    paths.append(write_spans(tmp_path, *make_request_trace("model call only", has_tool=False)))

    assert_consistent_answers(tenant, *paths)

    run_ids = [*(f"session-{index}" for index in range(len(orders))), "one request", "model call only"]
    assert get_run_endings(tenant) == dict.fromkeys(run_ids, ("terminated", "error", 10))
    event_count = len(tenant.call_operation("audit.list"))
    send_file(tenant, write_spans(tmp_path, *chain.from_iterable(traces)))
    assert len(tenant.call_operation("audit.list")) == event_count


def test_session_ends_only_with_root_of_its_last_turn(tenant, tmp_path):
    first_turn = make_request_trace("chat", root_fields={})
    last_root, *last_turn = make_request_trace("chat", root_fields={}, start_seconds=60)
    paths = [write_spans(tmp_path, *first_turn), write_spans(tmp_path, *last_turn)]
    assert_consistent_answers(tenant, *paths)
    assert get_run_endings(tenant) == {"chat": ("running", "unknown", 62)}

    assert_consistent_answers(tenant, *paths, write_spans(tmp_path, last_root))

    assert get_run_endings(tenant) == {"chat": ("terminated", "ok", 70)}


def test_web_traffic_adds_no_event_and_no_run(tenant, tmp_path):
    root = otlp.make_span("GET /cart", {"session.id": "browser"}, **FAILED)
    child = otlp.make_span("SELECT", {"session.id": "browser"}, **get_child_fields(root))

    assert assert_consistent_answers(tenant, write_spans(tmp_path, root, child)) == {}
    assert tenant.call_operation("audit.list") == []


def test_plain_root_does_not_replace_what_agents_report(tenant, tmp_path):
    roots = [
        otlp.make_span("POST /chat", {"session.id": "browser"}, **fields) for fields in ({}, FAILED, FAILED)
    ]
    agents = [
        make_agent_span({SESSION_ID: "agent failed"}, **get_child_fields(roots[0]), **FAILED),
        make_agent_span({SESSION_ID: "root failed"}, **get_child_fields(roots[1])),
        *(make_agent_span({RUN_ID: run_id}, **get_child_fields(roots[2])) for run_id in ("first", "second")),
    ]

    traces = assert_consistent_answers(tenant, write_spans(tmp_path, *roots), write_spans(tmp_path, *agents))

    assert {run_id: trace.status for run_id, trace in traces.items()} == {
        "agent failed": "error",
        "root failed": "error",
        "first": "ok",
        "second": "ok",
    }


def test_erasure_reaches_linked_traces(tenant, tmp_path):
    stored, late = make_request_trace("erased"), make_request_trace("erased")
    model_call = otlp.make_chat_span(1, 1, {SESSION_ID: "erased"})
    assert_consistent_answers(tenant, write_spans(tmp_path, *stored, model_call))
    (detail,) = tenant.call_operation("run.show", run="erased")
    assert detail["traces"] == [stored[0].trace_id.hex(), model_call.trace_id.hex()]

    tenant.run_command("audit", "erase", "--run", "erased", "--reason", "test", "--yes")
    for span in reversed(late):
        send_file(tenant, write_spans(tmp_path, span))
    tenant.run_command("audit", "sweep")  # finishes the erasure of the late trace now

    events = tenant.call_operation("audit.list")
    assert events
    assert [event for event in events if event.get("trace_id")] == []


def test_gemini_model_call_traces_are_in_their_run(tenant):
    paths = sorted((SHARED_DIRECTORY / "captures/gemini-cli").glob("0*"))
    if not paths:
        pytest.skip("the shared captures are absent")
    (run_id,) = assert_consistent_answers(tenant, *(path for path in paths if ".metrics." not in path.name))

    (detail,) = tenant.call_operation("run.show", run=run_id)
    span_names = Counter(span["name"] for span in tenant.call_operation("span.list", traces=detail["traces"]))
    assert (span_names["llm_call"], span_names["schedule_tool_calls"]) == (5, 4)
