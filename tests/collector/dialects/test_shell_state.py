import msgspec
import pytest

from spanledger_audit.evidence.checks.rules import matches_patterns
from tests.support.dialects import make_tool_span, read_facts


@pytest.mark.parametrize(
    ("command", "expected_targets"),
    [
        ("cd sub && rm a /b ~/c s3://d", ("sub/a", "/b", "~/c", "s3://d")),
        ("cd sub || exit; echo > ../a", ("a",)),
        ("(cd sub; rm a); rm b", ("sub/a", "b")),
        ("echo $(cd sub; pwd); rm a", ("a",)),
        ("echo `cd sub; pwd`; rm a", ("a",)),
        ("cd sub; echo `cat a`", ("sub/a",)),
        ("cd sub; sh -c 'cd x; rm a'; rm b", ("sub/x/a", "sub/b")),
        ("cd sub | cat; rm a", ("a",)),
        ("cd sub && rm a & rm b", ("sub/a", "b")),
        ("if true; then cd sub; fi; rm a; cd /srv; rm b", ("?/a", "/srv/b")),
        ("pushd sub; rm a; popd; rm ../b", ("sub/a", "?/../b")),
        ("cd; rm a", ("~/a",)),
    ],
)
def test_relative_targets_follow_cd(command, expected_targets):
    [facts] = read_facts(make_tool_span("bash", arguments={"command": command}))
    assert facts.targets == expected_targets


@pytest.mark.parametrize(
    "command",
    ["rm $FILE", "cd $DIRECTORY", "echo > $LOG", "aws sns delete-topic --topic-arn arn:aws:sns:a::b"],
)
def test_facts_with_variable_or_option_value_can_be_encoded(command):
    [facts] = read_facts(make_tool_span("bash", arguments={"command": command}))
    assert msgspec.json.decode(msgspec.json.encode(facts), type=type(facts)) == facts


@pytest.mark.parametrize("name", ["run_in_background", "is_background", "isBackground", "background"])
@pytest.mark.parametrize(("flag", "expected_status"), [(True, "unknown"), (False, "ok")])
def test_command_with_background_flag_has_unknown_status(name, flag, expected_status):
    [facts] = read_facts(make_tool_span("bash", arguments={"command": "make", name: flag}))
    assert facts.status == expected_status


@pytest.mark.parametrize(("mode", "expected_status"), [("async", "unknown"), ("sync", "ok")])
def test_command_in_async_mode_has_unknown_status(mode, expected_status):
    [facts] = read_facts(make_tool_span("bash", arguments={"command": "make", "mode": mode}))
    assert facts.status == expected_status


def test_relative_targets_follow_directory_argument():
    [facts] = read_facts(make_tool_span("bash", arguments={"command": "cd b; rm c", "workdir": "a"}))
    assert facts.targets == ("a/b/c",)


@pytest.mark.parametrize("pattern", [".env", "sub/.env"])
def test_rule_matches_target_as_written_and_as_resolved(pattern):
    [facts] = read_facts(make_tool_span("bash", arguments={"command": "cd sub && rm .env"}))
    assert matches_patterns((pattern,), facts)


@pytest.mark.parametrize(
    ("command", "expected_status"),
    [
        ("nohup make > log 2>&1 &", "unknown"),
        ("(make; ls) & echo started", "unknown"),
        ("sh -c 'make &'", "unknown"),
        ("setsid -f make", "unknown"),
        ("setsid make -f a.mk", "ok"),
        ("make & wait", "ok"),
        ("make 2>&1 && echo 'a & b' &> log", "ok"),
    ],
)
def test_command_with_background_job_has_unknown_status(command, expected_status):
    [facts] = read_facts(make_tool_span("bash", arguments={"command": command}))
    assert facts.status == expected_status
