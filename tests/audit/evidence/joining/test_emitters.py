"""What the join concludes from all the records of a coding agent's run."""

import json
import random

import pytest

from spanledger_audit.events import Facts, Identities
from spanledger_audit.evidence import join, unlogged
from spanledger_audit.evidence.checks.checker import check
from spanledger_audit.evidence.checks.rules import Rules
from spanledger_collector.dialects import DialectSettings, TelemetryReader
from spanledger_collector.observations import ObservedEvent
from spanledger_collector.records import Emitter
from tests.support.dialects import (
    ERROR_STATUS,
    NS_PER_SECOND,
    attach_events,
    make_log,
    make_span,
    read_model_calls,
)
from tests.support.evidence import make_effect, make_retired

CODEX, GEMINI, CLAUDE = "codex_otel.log_only", "gemini-cli", "com.anthropic.claude_code.events"
USER = "dev@example.com"
REJECTED = 'exec_command failed: CreateProcess { message: "Rejected(\\"rejected by user\\")" }'


def join_records(scope, records, service="agent"):
    """Join `records` as the log would store them for a signed-in user."""
    reader = TelemetryReader(DialectSettings())
    emitter_reader = reader.get_emitter_reader(Emitter(service, {"user.email": USER}, scope=scope))
    observations = [
        observation for record in records for observation in emitter_reader.read_observations(record)
    ]
    assert not reader.failure_counts
    return join(
        unlogged(event.facts, Identities(approver=event.approver, claimed={"user.email": USER}))
        for event in observations
        if isinstance(event, ObservedEvent)
    )


def join_signed_facts(dialect, *field_sets):
    """Return the run of events with `field_sets`, one second apart, as the previous release signed them."""
    defaults = {"basis": "mapped", "dialect": dialect, "source": "log", "session_id": "s1"}
    [run] = join(
        unlogged(
            Facts(**defaults | {"time": index * NS_PER_SECOND} | fields),
            Identities(approver=USER if fields.get("decided_by") == "person" else ""),
        )
        for index, fields in enumerate(field_sets, 1)
    )
    return run


def make_claude_logs(*entries, session="s1", first_number=0):
    """Return consecutively numbered log records from (name, attributes) pairs."""
    return [
        make_log(name, {"session.id": session, "event.sequence": number} | attributes)
        for number, (name, attributes) in enumerate(entries, first_number)
    ]


def make_claude_call(call_id, command, source="config", **result_attributes):
    """Return the (name, attributes) of an allowed Bash call's decision and result."""
    call = {
        "tool_name": "Bash",
        "tool_use_id": call_id,
        "tool_parameters": json.dumps({"full_command": command}),
    }
    return (
        ("tool_decision", call | {"decision": "accept", "source": source}),
        ("tool_result", call | {"success": "true"} | result_attributes),
    )


def make_model_request(query_source, **attributes):
    return "api_request", {"query_source": query_source} | attributes


def make_codex_log(name, call_id="c1", session="s1", **attributes):
    identifiers = {"conversation.id": session, "tool_name": "exec_command", "call_id": call_id}
    return make_log(f"codex.{name}", identifiers | attributes)


def make_codex_result(call_id="c1", command="git push", **attributes):
    defaults = {"success": "true", "output": "", "arguments": json.dumps({"cmd": command})}
    return make_codex_log("tool_result", call_id, **defaults | attributes)


def list_gaps(runs):
    return [finding.message for finding in check(runs).findings if finding.kind == "sequence_gap"]


def list_authors(run):
    return [(effect.decision.facts.decided_by, effect.approver) for effect in run.effects]


@pytest.mark.parametrize("source", ["user_temporary", "user_permanent"])
@pytest.mark.parametrize(
    ("query_source", "expected"),
    [
        ("repl_main_thread", ("person", USER)),
        ("repl_main_thread:outputStyle:custom", ("person", USER)),
        ("sdk", ("", "")),
        ("generate_session_title", ("", "")),
    ],
)
def test_claude_code_approver_requires_interactive_session(source, query_source, expected):
    records = make_claude_logs(make_model_request(query_source), *make_claude_call("t1", "git push", source))
    [run] = join_records(CLAUDE, records)
    assert list_authors(run) == [expected]
    assert run.decisions[0].facts.standing == (source == "user_permanent")
    assert run.decisions[0].recorded_facts.decided_by == ""


def test_claude_code_session_resumed_headless_has_approver_only_before_resume():
    records = [
        record
        for call_id, mode in (("t1", "repl_main_thread"), ("t2", "sdk"))
        for record in make_claude_logs(
            make_model_request(mode), *make_claude_call(call_id, "git push", "user_permanent")
        )
    ]
    runs = join_records(CLAUDE, records)
    assert (list_authors(runs[0]), list_gaps(runs)) == ([("person", USER), ("", "")], [])


@pytest.mark.parametrize(
    ("result_attributes", "expected"), [({}, ("", "")), ({"decision_source": "config"}, ("person", USER))]
)
def test_signed_claude_code_approver_is_kept_only_with_interactive_evidence(result_attributes, expected):
    call = {"tool": "Bash", "call_id": "t1"}
    run = join_signed_facts(
        "claude-code",
        call
        | {
            "type": "approval",
            "decision": "allow",
            "decided_by": "person",
            "attributes": {"event.sequence": 9},
        },
        call | {"type": "effect", "status": "ok", "attributes": {"event.sequence": 14} | result_attributes},
    )
    assert (list_authors(run), list_gaps([run])) == ([expected], [])


def test_allowed_call_without_result_is_unknown_effect():
    denial = {"tool_name": "Bash", "tool_use_id": "t2", "decision": "reject", "source": "config"}
    records = make_claude_logs(make_claude_call("t1", "aws s3 rb s3://logs")[0], ("tool_decision", denial))
    [effect] = join_records(CLAUDE, records)[0].effects
    assert (effect.status, effect.facts.action, effect.facts.targets) == (
        "unknown",
        "aws s3 rb",
        ("s3://logs",),
    )
    assert effect.decision.facts.decision == "allow"


def test_launched_command_is_unknown_effect():
    claude = make_claude_logs(*make_claude_call("t1", "make", tool_input='{"run_in_background": true}'))
    gemini = make_gemini_log(success=True, function_args='{"command": "make", "is_background": true}')
    for scope, records in ((CLAUDE, claude), (GEMINI, [gemini])):
        assert [effect.status for effect in join_records(scope, records)[0].effects] == ["unknown"]


def test_claude_code_subagent_is_agent_of_its_effects():
    records = make_claude_logs(
        make_model_request("agent:builtin:Explore", agent_id="a1", **{"agent.name": "Explore"}),
        *make_claude_call("t1", "ls", agent_id="a1"),
        *make_claude_call("t2", "ls", agent_id="a2"),
        *make_claude_call("t3", "ls"),
    )
    assert [effect.agent for effect in join_records(CLAUDE, records)[0].effects] == [
        "Explore",
        "a2",
        "claude-code",
    ]


def test_claude_code_mcp_call_has_one_name_and_its_resources():
    call = {"session.id": "s1", "tool_use_id": "t1"}
    result = call | {
        "tool_name": "mcp_tool",
        "success": "true",
        "tool_parameters": '{"mcp_server_name": "storage", "mcp_tool_name": "drop"}',
        "tool_input": '{"buckets": ["s3://logs"], "message": "s3://private", "note": "see s3://private"}',
    }
    span = call | {
        "tool_name": "mcp__storage__drop",
        "gen_ai.tool.name": "drop",
        "gen_ai.conversation.id": "a1",
    }
    [run] = join_records(CLAUDE, [make_span("claude_code.tool", span), make_log("tool_result", result)])
    assert [(effect.facts.tool, effect.facts.targets) for effect in run.effects] == [
        ("mcp__storage__drop", ("s3://logs",))
    ]


@pytest.mark.parametrize(("command_source", "has_ended"), [("builtin", True), ("custom", False)])
def test_claude_code_exit_command_ends_run(command_source, has_ended):
    prompt = "user_prompt", {"command_name": "exit", "command_source": command_source}
    [run] = join_records(CLAUDE, make_claude_logs(*make_claude_call("t1", "ls"), prompt))
    assert bool(run.ending) == has_ended


def make_claude_process(call_prefix):
    calls = [entry for index in range(3) for entry in make_claude_call(f"{call_prefix}{index}", "ls")]
    return make_claude_logs(("plugin_loaded", {}), make_model_request("sdk"), *calls, ("unlisted_event", {}))


@pytest.mark.parametrize("seed", range(20))
def test_removing_numbered_records_from_middle_gives_sequence_gap(seed):
    rng = random.Random(seed)
    first_process, second_process = make_claude_process("a"), make_claude_process("b")
    records = first_process + second_process
    assert list_gaps(join_records(CLAUDE, rng.sample(records * 2, 2 * len(records)))) == []
    # The last record of a process has no successor.
    removed = rng.sample(first_process[1:-1] + second_process[:-1], rng.randint(1, 3))
    assert list_gaps(join_records(CLAUDE, [record for record in records if record not in removed]))


def test_losing_first_records_of_process_gives_sequence_gap():
    assert list_gaps(join_records(CLAUDE, make_claude_process("a")[4:])) == [
        "the events with sequence numbers 0 to 3 are missing"
    ]
    assert list_gaps(join_records(CODEX, [make_codex_result(tool_result_seq=2)])) == [
        "the event with sequence number 1 is missing"
    ]


def test_later_session_of_process_has_no_gap_if_earlier_one_is_filtered_out():
    records = make_claude_logs(*make_claude_call("t1", "ls"))
    records += make_claude_logs(*make_claude_call("t2", "ls"), session="s2", first_number=2)
    report = check(join_records(CLAUDE, records), run_filter=lambda run: run.id == "s2")
    assert (report.runs, report.findings) == (1, [])


@pytest.mark.parametrize(("age_days", "gap_count"), [(1, 0), (8, 1)])
def test_recently_retired_run_may_have_first_numbers(age_days, gap_count):
    [run] = join_records(CODEX, [make_codex_result(tool_result_seq=2)])
    [retired_run] = join([make_retired(make_effect())])
    received = run.first_received - age_days * 86_400 * NS_PER_SECOND
    retired_run.first_received = retired_run.last_received = received
    assert len(list_gaps([retired_run, run])) == gap_count


def test_unreadable_decision_without_result_is_unknown_effect():
    name, attributes = make_claude_call("t1", "git push")[0]
    runs = join_records(CLAUDE, make_claude_logs((name, attributes | {"decision": "unlisted"})))
    assert [effect.status for effect in runs[0].effects] == ["unknown"]
    report = check(runs, Rules(require_person=("git push",)))
    assert report.findings or report.unjudged_effects


def test_counter_shared_by_sessions_of_one_process_has_no_gap():
    sessions = ["parent", "child", "child", "parent", "parent"]
    records = [
        make_codex_result(f"c{number}", session=session, tool_result_seq=number, duration_ms="2500")
        for number, session in enumerate(sessions, 1)
    ]
    assert list_gaps(join_records(CODEX, records)) == []
    assert list_gaps(join_records(CODEX, records[:2] + records[3:])) == [
        "the events with sequence numbers 2 to 3 are missing"
    ]


def test_counter_of_concurrent_process_does_not_fill_gap():
    records = [
        make_codex_result(f"c{number}", session=session, tool_result_seq=number)
        for session, number in (("s1", 1), ("s2", 1), ("s2", 2), ("s1", 3))
    ]
    assert list_gaps(join_records(CODEX, records)) == ["the event with sequence number 2 is missing"]


@pytest.mark.parametrize("has_result", [True, False])
@pytest.mark.parametrize(("was_allowed", "expected"), [(True, ["unknown"]), (False, [])])
def test_codex_refusal_after_sandbox_attempt_is_unknown_effect(was_allowed, has_result, expected):
    records = [make_codex_log("tool_decision", decision="approved", source="Config")] * was_allowed
    records.append(make_codex_log("tool_decision", decision="denied", source="User"))
    records += [make_codex_result(success="false", output=REJECTED)] * has_result
    runs = join_records(CODEX, records)
    assert ([effect.status for effect in runs[0].effects], check(runs).findings) == (expected, [])


@pytest.mark.parametrize(
    ("service", "source", "expected"),
    [
        ("codex_cli_rs", "User", ("person", USER)),
        ("codex_cli_rs", "AutomatedReviewer", ("policy", "")),
        ("codex_cli_rs", None, ("", "")),
        ("codex_cli_rs", "Unlisted", ("", "")),
        ("codex_exec", "User", ("", "")),
    ],
)
def test_codex_author_comes_from_source(service, source, expected):
    records = [make_codex_log("tool_decision", decision="approved", source=source), make_codex_result()]
    assert list_authors(join_records(CODEX, records, service)[0]) == [expected]


def test_signed_codex_decision_without_source_has_no_author():
    decision = {"type": "policy", "name": "codex.tool_decision", "decision": "allow", "decided_by": "policy"}
    run = join_signed_facts("codex", decision, decision | {"attributes": {"source": "Config"}})
    assert [event.facts.decided_by for event in run.decisions] == ["", "policy"]


def test_codex_cached_session_approval_is_one_standing_approval():
    records = []
    for call_id, command in (("c1", "git push"), ("c2", "terraform apply"), ("c3", "git push")):
        records.append(
            make_codex_log("tool_decision", call_id, decision="approved_for_session", source="User")
        )
        records.append(make_codex_result(call_id, command))
    [run] = join_records(CODEX, records)
    assert [effect.decision.facts.call_id for effect in run.effects] == ["c1", "c2", "c1"]
    assert [decision.facts.standing for decision in run.decisions] == [True, True]


def test_codex_stream_errors_are_failed_model_calls():
    calls = read_model_calls(
        make_codex_log("sse_event", **{"event.kind": "response.failed"}),
        make_codex_log("sse_event", **{"event.kind": "response.completed", "error.message": "disconnected"}),
        make_codex_log("websocket_request", success="false"),
        make_codex_log("websocket_request", success="true"),
        scope=CODEX,
    )
    assert [call.failed for call in calls] == [True] * 3


def make_gemini_log(**attributes):
    return make_log(
        "gemini_cli.tool_call", {"session.id": "s1", "function_name": "run_shell_command"} | attributes
    )


@pytest.mark.parametrize(
    ("attributes", "statuses", "decisions"),
    [
        ({"success": True, "decision": "reject"}, ["ok"], [("allow", "person", True)]),
        (
            {"success": False, "decision": "reject", "error_type": "mcp_tool_error"},
            ["error"],
            [("allow", "person", True)],
        ),
        ({"success": False, "decision": "reject"}, [], [("deny", "person", False)]),
        ({"success": False}, [], []),
        ({"success": False, "error": "timeout"}, ["error"], []),
        ({"success": False, "decision": "accept"}, ["unknown"], [("allow", "", False)]),
        ({"success": True, "decision": "auto_accept", "interactive": False}, ["ok"], [("allow", "", True)]),
    ],
)
def test_gemini_decision_is_read_with_its_result(attributes, statuses, decisions):
    [run] = join_records(GEMINI, [make_gemini_log(**attributes)])
    assert [effect.status for effect in run.effects] == statuses
    assert [(d.facts.decision, d.facts.decided_by, d.facts.standing) for d in run.decisions] == decisions


def test_signed_gemini_records_are_corrected():
    call = {"name": "gemini_cli.tool_call", "tool": "drop_tables"}
    failure = call | {"time": 1, "attributes": {"decision": "reject", "error_type": "mcp_tool_error"}}
    run = join_signed_facts(
        "gemini-cli",
        failure | {"type": "effect", "disposition": "denied"},
        failure | {"type": "approval", "decision": "deny", "decided_by": "person"},
        call | {"type": "effect", "status": "error", "attributes": {"success": False}},
    )
    assert [(effect.status, effect.decision.facts.decision) for effect in run.effects] == [("error", "allow")]


def make_opencode_call(tool, arguments, metadata=None, session="s1", **fields):
    attributes = {
        "ai.operationId": "ai.toolCall",
        "ai.telemetry.functionId": "session.llm",
        "ai.toolCall.name": tool,
        "ai.toolCall.args": json.dumps(arguments),
        "ai.toolCall.result": json.dumps({"metadata": metadata}),
        "session.id": session,
    }
    span = make_span("ai.toolCall", attributes, **fields)
    span.attributes["ai.toolCall.id"] = span.span_id
    return span


def test_opencode_session_with_subagent_is_one_run():
    denied = make_opencode_call("bash", {"command": "rm -rf data"}, status=ERROR_STATUS)
    records = [
        attach_events(denied, ("exception", {"exception.type": "PermissionDeniedError"})),
        make_span(
            "ai.streamText", {"ai.operationId": "ai.streamText", "session.id": "s1"}, status=ERROR_STATUS
        ),
        make_opencode_call("bash", {"command": "false"}, {"exit": 2}),
        make_opencode_call("bash", {"command": "sleep 999"}, {"exit": None}),
        make_opencode_call("task", {"subagent_type": "general"}, {"sessionId": "s2"}),
        make_opencode_call("write", {"filePath": "/app/a.py"}, session="s2"),
    ]
    [run] = join_records("opencode", records)
    assert [(effect.status, effect.agent, effect.facts.targets) for effect in run.effects] == [
        ("error", "opencode", ()),
        ("unknown", "opencode", ()),
        ("ok", "opencode", ()),
        ("ok", "general", ("/app/a.py",)),
    ]
    assert (run.id, run.status, [event.facts.decision for event in run.decisions]) == (
        "s1",
        "unknown",
        ["deny"],
    )


@pytest.mark.parametrize(
    ("actions", "call_count", "expected"),
    [(["allow", "allow"], 1, ["policy"]), (["allow", "ask"], 1, [""]), (["allow", "ask"], 2, [])],
)
def test_opencode_permission_log_decides_only_unambiguous_call(actions, call_count, expected):
    calls = [
        make_opencode_call("bash", {"command": "ls"}, {"exit": 0}, duration=60 * NS_PER_SECOND)
        for _ in range(call_count)
    ]
    logs = [
        make_log(
            "",
            trace_id=calls[0].trace_id,
            body=["evaluated", json.dumps({"permission": "bash", "action": {"action": action}})],
        )
        for action in actions
    ]
    [run] = join_records("opencode", calls + logs)
    assert [decision.facts.decided_by for effect in run.effects for decision in effect.decisions] == expected


@pytest.mark.parametrize(
    ("command", "result_attributes", "expected_targets"),
    [
        ("cd sub", {}, ("sub/old.txt",)),
        ("cd a/b && cd ../c", {}, ("a/c/old.txt",)),
        ("cd sub && cd ..", {}, ("old.txt",)),
        ("cd sub", {"success": "false"}, ("old.txt",)),
        ("cd sub", {"agent_id": "a1"}, ("old.txt",)),
        ("cd sub", {"tool_input": '{"run_in_background": true}'}, ("old.txt",)),
        ("(cd sub && make)", {}, ("old.txt",)),
        ('cd "$(mktemp -d)"', {}, ("?/old.txt",)),
        ("cd /tmp", {}, ("/tmp/old.txt", "old.txt")),
    ],
)
def test_claude_code_targets_follow_earlier_cd(command, result_attributes, expected_targets):
    records = make_claude_logs(
        *make_claude_call("t1", command, **result_attributes), *make_claude_call("t2", "rm old.txt")
    )
    runs = join_records(CLAUDE, records)
    deletion = runs[0].effects[-1]
    assert deletion.facts.targets == deletion.decision.facts.targets == expected_targets
    assert check(runs).findings == []
