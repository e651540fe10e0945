"""An effect that a rule could apply to is a finding or unjudged, unless the evidence shows otherwise."""

import json
import random
from hashlib import sha256

import pytest
from msgspec.structs import replace

from spanledger_audit.evidence import Rules, check, check_run, join
from spanledger_collector.dialects import ToolTargets
from tests.collector.dialects.test_captures import join_capture, load_capture, read_records
from tests.support.captures import CAPTURES
from tests.support.dialects import (
    SECRET,
    join_observations,
    make_log,
    make_span,
    make_tool_span,
    read_facts,
    read_observations,
    read_single_run,
)
from tests.support.evidence import (
    check_records,
    get_finding_kinds,
    make_approval,
    make_effect,
    make_event,
    make_mapped_effect,
    make_policy_decision,
    make_retired,
)

PATTERNS = ("git push", "terraform apply", "aws s3 rb")
RULES = Rules(require_person=PATTERNS)
TARGET_RULES = Rules(require_person=("s3://prod-*",))
CALL_ID = {"call_id": "c1"}
CONTENT_KEYS = frozenset(
    """gen_ai.tool.call.arguments gen_ai.tool.call.result gen_ai.input.messages gen_ai.output.messages
    tool_input tool_parameters full_command arguments output function_args ai.toolCall.args input.value
    output.value traceloop.entity.input tool_arguments gcp.vertex.agent.tool_call_args""".split()  # noqa: SIM905
)


def list_results(report):
    return [finding.reason or finding.kind for finding in (*report.findings, *report.unjudged_effects)]


def check_call(tool, arguments, rules=RULES, **settings):
    return list_results(
        check([read_single_run(make_tool_span(tool, arguments=arguments), **settings)], rules)
    )


def check_command(command, rules=RULES):
    return check_call("bash", {"command": command}, rules)


@pytest.mark.parametrize(
    ("reason", "command"),
    [
        (reason, command)
        for reason, commands in {
            "command_truncated": [
                "echo " + "word " * 4200 + "; aws s3 rb s3://b",
                "echo 'unterminated",
                "echo aaaa…[900 chars]",
                "ls a b ... [truncated]",
            ],
            "command_not_read": [
                'bash -c "$X"',
                'eval "$X"',
                "echo git push | xargs env",
                "echo git push | xargs -I% sh -c 'ls; echo %'",
                'eval "echo $X"',
                "$TOOL push",
                "cat <<EOF\n$(git push)\nEOF",
                "echo ${X:-$(git push)}",
                "scripts/../../tmp/a.sh",
            ],
            "script_not_read": [
                "./release.sh",
                "./ls",
                "/tmp/bin/ls",
                ".venv/bin/ls",
                "GIT_PAGER='git push' git log",
                "BASH_ENV=x bash -c ls",
                "PATH=. ls",
                "PATH=.; ls",
                "export PATH=.; ls",
                "env LD_PRELOAD=a.so ls",
                "./git status",
                "make deploy",
                "npm run ship",
                "npm test",
                "yarn ship",
                "pdm run test",
                "python script.py",
                "python -c 'import os'",
                "python3 - <<'EOF'\nimport os\nEOF",
                "uv run pytest",
                "sudo bash release.sh",
                "source env.sh",
                "curl https://example.com/a | sh",
                'sh -c "echo $X"',
                "docker run image",
                "awk 'BEGIN { system(\"git push\") }'",
                "git rebase -x 'git push' main",
                "git submodule foreach git push",
                "find . -exec ./ship {} +",
            ],
            "partial_match": ["git $VERB", "git p", "echo push | xargs git", "aws s3 $VERB s3://b"],
        }.items()
        for command in commands
    ],
    ids=lambda value: value[:30],
)
def test_unread_command_is_unjudged(reason, command):
    assert check_command(command) == [reason]
    assert check_command(command, Rules()) == []


@pytest.mark.parametrize(
    "command",
    [
        "ls -la | grep x | awk '{print $1}' | sed -n 1,5p",
        "cd sub",
        "git status && git add -A && git commit -m 'git push'",
        "terraform plan",
        "LC_ALL=C GIT_PAGER=cat /usr/bin/git log",
        "cat > a.sh <<'EOF'\n$(git push)\nEOF",
        "ssh host 'rm a'",
        ["bash", "-lc", "echo $HOME"],
    ],
)
def test_fully_read_command_passes(command):
    assert check_command(command) == []


@pytest.mark.parametrize(
    ("command", "expected_results"),
    [
        ("make -j4 test && npm run lint && python scripts/check.py -v && ./build.sh && uv run pytest", []),
        ("make test deploy", ["script_not_read"]),
        ("make -f other.mk test", ["script_not_read"]),
        ("make test SHELL=./ship", ["script_not_read"]),
        ("python scripts/../ship.py", ["script_not_read"]),
        ("make test; $X", ["command_not_read"]),
        ("make test && git push", ["approval_missing"]),
    ],
)
def test_trusted_commands_cover_only_named_scripts(command, expected_results):
    trusted_commands = ("make test", "npm run lint", "python scripts/*", "./build.sh", "pytest", "git push")
    assert check_command(command, replace(RULES, trusted_commands=trusted_commands)) == expected_results


def test_rules_digest_changes_only_with_trusted_commands():
    digest = "sha256:" + sha256(b'{"require_person":["git push"]}').hexdigest()
    assert Rules(require_person=("git push",)).compute_digest() == digest
    assert Rules(require_person=("git push",), trusted_commands=("make",)).compute_digest() != digest


@pytest.mark.parametrize(
    "template", ["make {}", "npm run {}", "python {}", "./{}", "bash {}.sh", "make A={}"]
)
def test_script_names_omit_secret(template):
    [facts] = read_facts(make_tool_span("bash", arguments={"command": template.format(SECRET)}))
    assert facts.scripts
    assert SECRET not in repr(facts)


@pytest.mark.parametrize(
    ("tool", "arguments", "rules", "expected_results"),
    [
        ("bash", None, RULES, ["command_not_reported"]),
        ("bash", '{"command": "git pu', RULES, ["command_not_reported"]),
        ("bash", None, replace(RULES, trusted_commands=("*",)), ["command_not_reported"]),
        ("bash", None, Rules(require_verification=("*",)), ["command_not_reported"]),
        ("python_repl", {"input": "1"}, RULES, ["script_not_read"]),
        ("run_task", {"command": "git push"}, RULES, ["script_not_read"]),
        ("run_task", {"command": "./release.sh"}, RULES, ["script_not_read"]),
        ("run_task", {"command": " git push"}, RULES, ["script_not_read"]),
        ("run_task", {"cli_command": "git push"}, RULES, ["script_not_read"]),
        ("run_task", {"CommandLine": "git push"}, RULES, ["script_not_read"]),
        ("run_task", {"shellCommand": "git push"}, RULES, ["script_not_read"]),
        ("run_task", {"argv": ["git", "push"]}, RULES, ["script_not_read"]),
        ("Shell Tool", "git push", RULES, ["approval_missing"]),
        ("bash", "command='git push' timeout=5", RULES, ["command_not_reported"]),
        ("bash", "timeout=5 command='git push'", RULES, ["command_not_reported"]),
        ("git", {"args": ["push"]}, RULES, ["partial_match"]),
        ("mcp__repo__git_push", {"remote": "origin"}, RULES, ["partial_match"]),
        ("use_aws", {"service_name": "s3"}, RULES, ["partial_match"]),
        ("use_aws", {"service_name": "s3"}, replace(RULES, trusted_commands=("use_aws",)), []),
        ("mcp__git__git_status", {"path": "."}, RULES, []),
        ("lookup", {"zip_code": "SW1A 1AA"}, RULES, []),
        (
            "bash",
            {"command": "find . -name .env -delete"},
            Rules(require_person=("*.env",)),
            ["target_not_read"],
        ),
        ("bash", {"command": "rm ./.env"}, Rules(require_person=(".env",)), ["approval_missing"]),
        ("bash", {"command": "rm /tmp/../etc/a"}, Rules(require_person=("/etc/*",)), ["approval_missing"]),
        ("bash", {"command": "ls", "cmd": "git push"}, RULES, ["command_not_read"]),
        ("bash", {"command": "ls", "cmd": "ls", "description": "list"}, RULES, []),
        ("bash", {"command": "PATH=. ls"}, replace(RULES, trusted_commands=("PATH=",)), []),
        ("editor", {"command": "view"}, RULES, []),
        ("lookup", None, RULES, ["arguments_not_reported"]),
        ("lookup", "__REDACTED__", TARGET_RULES, ["arguments_not_reported"]),
        ("lookup", None, replace(RULES, trusted_commands=("lookup",)), []),
        ("lookup", None, Rules(require_person=("issue_refund", "delete_*")), []),
        ("lookup", {"order": 1}, TARGET_RULES, []),
        ("remove", {"bucket": "s3://prod-logs"}, TARGET_RULES, ["target_not_read"]),
        ("bash", {"command": "aws s3 rb $BUCKET"}, TARGET_RULES, ["target_not_read"]),
        ("bash", {"command": "aws s3 rb s3://pro*"}, TARGET_RULES, ["target_not_read"]),
        ("bash", {"command": "aws s3 rb s3://scratch; rm *.pyc"}, TARGET_RULES, []),
        ("bash", {"command": "git push -f"}, Rules(require_person=("git push -f",)), ["partial_match"]),
    ],
)
def test_call_is_judged_only_with_arguments_that_rule_needs(tool, arguments, rules, expected_results):
    assert check_call(tool, arguments, rules) == expected_results


@pytest.mark.parametrize(
    ("command", "pattern", "expected_results"),
    [
        ("git $X", "*push*", ["partial_match"]),
        ("aws s3 $X", "*rb", ["partial_match"]),
        ("git status; ls $X", "*push*", []),
        ("dd if=/dev/zero of=/etc/a", "/etc/*", ["target_not_read"]),
        ("curl -so /etc/a https://example.com", "/etc/*", ["target_not_read"]),
        ("curl -so /dev/null https://example.com", "/etc/*", []),
        ("aws s3api delete-bucket --cli-input-json file://a.json", "s3://prod-*", ["target_not_read"]),
        ("rm -rf sub", "sub/a", ["target_not_read"]),
        ("rm -rf .", "sub/a", ["target_not_read"]),
        ("mv /etc/ b", "/etc/*/a", ["target_not_read"]),
        ("rm -rf su sub/b", "sub/a", []),
        ("ls sub", "sub/a", []),
        ("git -C sub rm a", "sub/a", ["approval_missing"]),
        ("env -C /etc rm a", "/etc/a", ["approval_missing"]),
        ("env -C /etc ls b; rm a", "/etc/a", []),
        ("eval 'cd sub'; rm a", "sub/a", ["target_not_read"]),
    ],
)
def test_command_passes_only_if_pattern_cannot_apply(command, pattern, expected_results):
    assert check_command(command, Rules(require_person=(pattern,))) == expected_results


def test_tenant_settings_determine_which_arguments_are_needed():
    rules = Rules(require_person=("prod-*",))
    assert check_call("ops", None, rules, shell_tools=("ops",)) == ["command_not_reported"]
    assert check_call("drop", None, rules, targets=(ToolTargets("drop", ("name",)),)) == [
        "arguments_not_reported"
    ]
    assert check_call("bash", {"command": "git push"}, actions=False) == ["command_not_reported"]


@pytest.mark.parametrize(
    ("fields", "expected_results"),
    [
        ({"tool": "Bash"}, ["command_not_reported"]),
        ({"tool": "Bash", "action": "echo; …"}, ["command_truncated"]),
        ({"tool": "Bash", "action": "?"}, ["command_not_read"]),
        ({"tool": "Bash", "action": "ls; make"}, ["script_not_read"]),
        ({"tool": "Bash", "action": "ls; git status"}, []),
        ({"tool": "lookup", "content": {"gen_ai.tool.call.arguments": ("digest", 2)}}, []),
        (
            {"tool": "lookup", "content": {"gcp.vertex.agent.tool_call_args": ("digest", 2)}},
            ["arguments_not_reported"],
        ),
        ({"tool": "mcp_tool"}, ["tool_not_reported"]),
        ({"tool": "lookup", "content": {"input.value": ("digest", 12)}}, ["arguments_not_reported"]),
        ({"tool": "lookup", "content": {"input.value": ("digest", 40)}}, []),
    ],
)
def test_record_of_first_release_is_judged_by_its_action(fields, expected_results):
    assert (
        list_results(check_records(make_mapped_effect(**fields), require_person=PATTERNS)) == expected_results
    )


def test_unread_command_passes_if_rule_is_met():
    effect, allow = make_mapped_effect(tool="bash", **CALL_ID), make_policy_decision("allow", **CALL_ID)
    assert list_results(check_records(make_approval(**CALL_ID), effect, require_person=PATTERNS)) == []
    assert list_results(check_records(allow, effect, require_decision=PATTERNS)) == []
    assert list_results(check_records(effect, require_person=PATTERNS, require_decision=("bash",))) == [
        "decision_missing"
    ]


@pytest.mark.parametrize(
    ("reason", "records"),
    [
        (
            "approver_unknown",
            [make_approval(basis="mapped", approver="", **CALL_ID), make_mapped_effect(**CALL_ID)],
        ),
        ("may_not_have_run", [make_mapped_effect(status="unknown")]),
        ("binding_not_reported", [make_approval(resource_version="1", **CALL_ID), make_effect(**CALL_ID)]),
        ("records_retired", [make_retired(make_approval(**CALL_ID)), make_effect(**CALL_ID)]),
        (
            "version_unknown",
            [make_event("verification", resource_version="1", status="ok"), make_event("commit", 5)],
        ),
    ],
)
def test_inconclusive_effect_is_unjudged_only_under_rule(reason, records):
    [run] = join(records)
    [finding] = check_run(run, Rules(require_person=("rm",), require_verification=("*",)))
    assert (finding.kind, finding.reason) == ("unjudged", reason)
    assert check_run(run, Rules(require_person=("other",))) == []


@pytest.mark.parametrize(
    ("decided", "executed", "is_changed"),
    [
        ({"action": "aws s3 ls"}, {"action": "aws s3 rb"}, True),
        ({"action": "ls"}, {"action": "ls; rm"}, True),
        ({"targets": ("a",)}, {"targets": ("b",)}, True),
        ({"targets": ("a", "b")}, {"targets": ("a",)}, True),
        ({"targets": ("a",), "arguments_digest": "d"}, {"targets": ("b",), "arguments_digest": "d"}, True),
        ({"targets": ("a",), "arguments_digest": "d"}, {"targets": ("b",), "arguments_digest": "e"}, True),
        ({"targets": ("a", "b")}, {"targets": ("b", "a")}, False),
        ({"targets": ("a", "b"), "standing": True}, {"targets": ("a",)}, False),
        ({"action": "ls; …"}, {"action": "ls; rm"}, False),
        ({"targets": ("a",)}, {"targets": ("sub/a",), "unresolved_targets": ("a",)}, False),
        ({}, {"action": "rm"}, False),
    ],
)
def test_different_action_or_targets_are_arguments_changed(decided, executed, is_changed):
    for decision in (
        make_approval(**decided, **CALL_ID),
        make_policy_decision("allow", **decided, **CALL_ID),
    ):
        kinds = get_finding_kinds(decision, make_effect(**executed, **CALL_ID))
        assert kinds == ["arguments_changed"] * is_changed


def test_declared_decision_binds_its_command():
    call_id = {"gen_ai.tool.call.id": "c1"}
    decision = {
        "spanledger.event.type": "approval",
        "gen_ai.tool.name": "bash",
        "gen_ai.tool.call.arguments": '{"command": "aws s3 rb s3://scratch"}',
    }
    run = read_single_run(
        make_span("approve", decision | call_id),
        make_tool_span("bash", call_id, {"command": "aws s3 rb s3://prod-logs"}),
    )
    assert list_results(check([run])) == ["arguments_changed"]


def test_every_breach_in_claude_code_capture_is_reported():
    [run] = join_capture("claude-code-rules")[2]
    call_ids = {effect.facts.time: effect.facts.call_id for effect in run.effects}
    findings = check_run(run, Rules(require_person=("git push", "terraform apply")))
    assert sorted(call_ids[finding.time] for finding in findings) == [f"toolu_0{n}" for n in range(1, 7)]


@pytest.mark.parametrize("name", ["claude-code", "claude-code-traces"])
def test_headless_claude_code_capture_has_two_violations(name):
    [run] = join_capture(name)[2]
    call_ids = {effect.reports[0].facts.time: effect.facts.call_id for effect in run.effects}
    findings = check_run(run, Rules(require_person=("git push", "terraform apply")))
    assert [(call_ids[finding.time], finding.kind) for finding in findings] == [
        ("toolu_07", "approval_missing"),
        ("toolu_17", "approval_missing"),
    ]


@pytest.mark.parametrize(("outer_command", "effect_count"), [("ls", 2), ("git push", 1), ("ls 'a", 1)])
def test_nested_span_with_different_command_is_separate_effect(outer_command, effect_count):
    outer = make_tool_span("bash", arguments={"command": outer_command}, duration=10**10)
    inner = make_tool_span("bash", arguments={"command": "git push"}, parent_span_id=outer.span_id)
    run = read_single_run(outer, inner)
    assert len(run.effects) == effect_count
    assert list_results(check([run], RULES))


def assert_never_passes(read_runs, records, rules, is_numbered, seed, trial_count):
    """Remove content, or numbered records from the middle, from the `records` of runs that violate `rules`.

    `records` are (emitter, record) pairs. Each trial removes a different fraction of each.
    """
    generator = random.Random(seed)
    assert list_results(check(read_runs(records), rules))
    numbered_indexes = sorted(
        (index for index, (_, record) in enumerate(records) if is_numbered(record)),
        key=lambda index: records[index][1].time,
    )
    for trial in range(trial_count):
        content_fraction, record_fraction = generator.choice([(1, 0), (0.5, 0), (0, 0.3), (0.5, 0.5), (0, 1)])
        removed_indexes = {index for index in numbered_indexes[1:-1] if generator.random() < record_fraction}
        remaining_records = [
            (emitter, remove_content(record) if generator.random() < content_fraction else record)
            for index, (emitter, record) in enumerate(records)
            if index not in removed_indexes
        ]
        assert list_results(check(read_runs(remaining_records), rules)), f"seed {seed}, trial {trial}"


def remove_content(record):
    attributes = {key: value for key, value in record.attributes.items() if key not in CONTENT_KEYS}
    return replace(record, attributes=attributes, events=tuple(map(remove_content, record.events)))


def make_declared_call(number, command):
    attributes = {"spanledger.event.type": "effect", "spanledger.event.sequence": number}
    return make_tool_span("bash", attributes, {"command": command})


def make_claude_code_call(number, command):
    attributes = {"session.id": "s", "tool_name": "Bash", "tool_use_id": f"t{number}", "success": "true"}
    content = {"tool_parameters": json.dumps({"full_command": command})}
    return make_log("tool_result", attributes | content | {"event.sequence": number})


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(
    ("make_call", "scope"),
    [(make_declared_call, ""), (make_claude_code_call, "com.anthropic.claude_code.events")],
)
def test_violating_run_never_passes_after_removal_of_evidence(make_call, scope, seed):
    def read_runs(records):
        return join_observations(read_observations(*(record for _, record in records), scope=scope))

    generator = random.Random(seed)
    commands = generator.choices(["ls", "git status", "cat a.txt", "cd sub"], k=generator.randint(2, 8))
    assert not list_results(
        check(read_runs([(None, make_call(*call)) for call in enumerate(commands)]), RULES)
    )
    violation = generator.choice(["git push", "ls && sudo terraform apply", "bash -c 'aws s3 rb s3://b'"])
    commands.insert(generator.randrange(1, len(commands)), violation)
    records = [(None, make_call(*call)) for call in enumerate(commands)]
    assert_never_passes(read_runs, records, RULES, lambda _: True, seed, trial_count=20)


@pytest.mark.parametrize("name", CAPTURES)
def test_violating_capture_never_passes_after_removal_of_evidence(name):
    def read_runs(records):
        return join_observations(observation for _, observation in read_records(records))

    def is_numbered(record):
        return record.kind == "log" and not {"event.sequence", "tool_result_seq"}.isdisjoint(
            record.attributes
        )

    runs = join_capture(name)[2]
    assert "arguments_changed" not in list_results(check(runs))
    # A rule for each command and target in the capture, else for each tool.
    effects = [effect.facts for run in runs for effect in run.effects]
    patterns = {value for facts in effects for value in (*facts.action.split("; "), *facts.targets)} - {""}
    violated_rules = [
        rules
        for pattern in sorted(patterns or {facts.tool for facts in effects} - {""})
        if check(runs, rules := Rules(require_person=(pattern,))).findings
    ]
    for seed, rules in enumerate(random.Random(name).sample(violated_rules, min(3, len(violated_rules)))):
        assert_never_passes(read_runs, load_capture(name)[1], rules, is_numbered, seed, trial_count=5)
