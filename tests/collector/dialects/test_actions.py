import random

import pytest

from spanledger_collector.dialects import ToolTargets
from tests.support.dialects import ERROR_STATUS, SECRET, make_tool_span, read_facts


def summarize_command(command, **settings):
    effect = read_facts(make_tool_span("bash", arguments={"command": command}), **settings)[0]
    return effect.action, list(effect.targets)


@pytest.mark.parametrize(
    ("command", "action", "targets"),
    [
        ("aws s3 rb s3://prod-logs --force", "aws s3 rb", ["s3://prod-logs"]),
        ("aws --profile s3 s3 rb --force 's3://prod-logs'", "aws s3 rb", ["s3://prod-logs"]),
        ("aws s3api delete-bucket --bucket prod-logs", "aws s3api delete-bucket", ["s3://prod-logs"]),
        (
            "aws iam delete-policy --policy-arn arn:aws:iam::123456789012:policy/p",
            "aws iam delete-policy",
            ["arn:aws:iam::123456789012:policy/p"],
        ),
        ("gcloud storage rm -r gs://b/o", "gcloud storage rm", ["gs://b/o"]),
        (
            "cd /srv && sudo -u deploy FOO=1 timeout 5s /bin/rm -rf -- build 'my dir'",
            "rm",
            ["/srv/build", "/srv/my dir"],
        ),
        (
            ["bash", "-lc", "git -C push add a.txt && git commit -am 'x y'"],
            "git add; git commit",
            ["push/a.txt"],
        ),
        (["rm", "a b"], "rm", ["a b"]),
        ("cat a.log | grep error | tee -a out.txt 2>&1 >/dev/null", "cat; grep; tee", ["a.log", "out.txt"]),
        ("cat > f.py <<'EOF'\nprint(1)\nEOF\nchmod 600 f.py", "cat; chmod", ["f.py"]),
        ("bash <<EOF\nrm a\nEOF", "rm", ["a"]),
        (
            'git commit -m "$(cat <<\'EOF\'\nIt\'s "done" :)\nEOF\n)" && git push',
            "cat; git commit; git push",
            [],
        ),
        ("echo $(rm a) `rm b` <(rm c)", "rm; echo", ["a", "b", "c"]),
        ("for f in a b; do if [[ -f x && -d y ]]; then rm $f; fi; done", "rm", ["$f"]),
        ("case $x in yes|y) rm a;; *) ls;; esac; touch b", "rm; ls; touch", ["a", "b"]),
        ("git clone git@example.com:team/app.git # rm a", "git clone", ["example.com:team/app.git"]),
        (
            "curl -sSX DELETE \\\r\n https://api.example.com:8443/v1/users/42",
            "curl",
            ["https://api.example.com:8443/v1/users/42"],
        ),
        ("find /tmp/x -name '*.o' -delete", "find -delete", ["/tmp/x"]),
        ("find logs -name '*.o' -exec rm {} + -exec touch done \\;", "find; rm; touch", ["logs", "done"]),
        ("ssh -i key -p 22 host 'aws s3 rb s3://b'", "ssh; aws s3 rb", ["s3://b"]),
        (
            "aws secretsmanager delete-secret --secret-id arn:aws:secretsmanager:::secret:a",
            "aws secretsmanager delete-secret",
            ["arn:aws:secretsmanager:::secret:a"],
        ),
        ("sed -i s/a/b/ f; sed -e s/a/b/ g", "sed", ["f", "g"]),
        ("kubectl -n prod delete namespace shop", "kubectl delete namespace", []),
        ("python3.11 manage.py flush", "python3.11", []),
        ("uv run aws s3 rb s3://b", "uv run; aws s3 rb", ["s3://b"]),
        (
            "uv --directory api run --with awscli --frozen -- aws s3 rb s3://b",
            "uv run; aws s3 rb",
            ["s3://b"],
        ),
        ("uv run --new-flag aws s3 rb s3://b", "uv run; ?", ["s3://b"]),
        ("uv run --new-option value aws s3 rb s3://b", "uv run; ?", ["s3://b"]),
        ("uv run --no-sync python -u -m awscli s3 rb s3://b", "uv run; python -m; aws s3 rb", ["s3://b"]),
        ("uv tool run ruff@0.5.1 check > report", "uv tool run; ruff", ["report"]),
        ("uv tool install ruff; uv run; npm run rm a", "uv tool; uv run; npm run", []),
        ("npx -y @acme/cli@latest deploy; npx -c 'rm a'", "npx; cli; rm", ["a"]),
        ("sudo poetry run env A=1 bash <<EOF\nrm a\nEOF", "poetry run; rm", ["a"]),
        ("conda run -n ml git commit -m x", "conda run; git commit", []),
        ("aws-vault exec prod -- aws s3 rb s3://b", "aws-vault exec; aws s3 rb", ["s3://b"]),
        ("docker compose -f a.yml exec -T db rm -r /data", "docker compose exec; rm", ["/data"]),
        ("kubectl -n prod exec -it api -c app -- rm /a", "kubectl exec; rm", ["/a"]),
        ("kubectl exec --filename=pod.yaml -- rm /a", "kubectl exec; rm", ["/a"]),
        ("bash -euo pipefail +O extglob --norc -c 'rm a'", "rm", ["a"]),
        ("bash -o pipefail <<< 'rm a'", "rm", ["a"]),
        ("bash deploy.sh -c prod", "bash", []),
        ("command -v rm; command rmdir a", "rmdir", ["a"]),
        ("podman exec -l echo cat a; sudo --new-flag rm a", "podman exec; ?", []),
        (
            'docker exec -itu root "$ID" rm a; kubectl exec $POD --new-option x -- rm b',
            "docker exec; rm; kubectl exec",
            ["a", "b"],
        ),
        (
            "sudo -Eupostgres xargs -0 -I{} cp -t d {} a; ssh -oA=b host -t rm b",
            "cp; ssh; rm",
            ["d", "a", "b"],
        ),
        (
            "ls -la a; tail -50 b; head -n5 c; sed -Ei.bak s/a/b/ d; git rm -r --cached e",
            "ls; tail; head; sed; git rm",
            [*"abcde"],
        ),
        ("rm --new-flag a b; rm --new-option=x c; rm --new-flag -- d", "rm", ["b", "c", "d"]),
        ("aws --debug s3 cp --recursive s3://from s3://to", "aws s3 cp", ["s3://from", "s3://to"]),
        (
            "curl -fsSL --max-time 5 https://a/x; psql -d postgres://b/y",
            "curl; psql",
            ["https://a/x", "postgres://b/y"],
        ),
        (
            "scripts/test; .venv/bin/python -m pytest; ./terraform destroy; env",
            "test; python -m; pytest; terraform destroy; env",
            [],
        ),
        ("f() { rm a; }; function g { rm b; }", "rm", ["a", "b"]),
        (
            "x=($(ls a)); [[ $(cat b) =~ (x|y) ]]; ((n = $(wc -l < c))); rm !(x|y) d",
            "ls; cat; wc; rm",
            [*"abcd"],
        ),
        ("$TOOL run", "?", []),
        ("rm a; echo 'unclosed", "rm; echo; …", ["a"]),
    ],
)
def test_shell_command_yields_action_and_targets(command, action, targets):
    assert summarize_command(command) == (action, targets)


@pytest.mark.parametrize("secret", [SECRET, "hunter2"])
@pytest.mark.parametrize(
    "command",
    [
        "echo @ > f",
        "TOKEN=@ env KEY=@ deploy @ --key=@",
        "export KEY=@; arr=(@ @); x=@",
        "git @",
        "git commit -m @ -m https://example.com/@",
        "git commit -am 'fix; @ && @'",
        'git commit -m "a \\" ; @"',
        "git tag -a v1 https://example.com/@",
        "git push https://@{AT}example.com/r.git",
        "aws s3 @",
        "aws secretsmanager put-secret-value --secret-string s3://@",
        "curl -u a:@ -H 'X: @' -d https://example.com/@ 'https://u:@{AT}example.com/p?k=@#@'",
        "curl --data-urlencode https://example.com/@ https://example.com/a;jsessionid=@",
        "curl https://u:@/x{AT}example.com/ https://@/x{AT}example.com/ 'https://u:@?x{AT}example.com'",
        "curl https://hooks.example.com/services/T0/B0/x9Kq2Lm4Zt7Wv1Bn@",
        "curl https://example.com/users/@{AT}example.com",
        "psql postgres://u:@{AT}db/app -c 'select @'",
        "mysql -p@; redis-cli -a @; sshpass -p @ ssh h",
        "sudo -p @ ls; sudo -Su @ ls",
        "grep @ f; rg -e @; sed s/@/x/ f; sed -ne /@/p f; sed -i '' s/@/x/ f; sed -i .bak -E s/@/x/ f",
        "find . -name @ -exec grep @ {} +",
        "stat -c @ f; tree -P @; du --exclude @ .; ls --ignore @",
        "redis-cli set link https://example.com/@",
        "ssh -o @ @; ssh host echo @; ssh host -o @",
        "cat <<EOF\n@\nrm @\nEOF",
        "cat <<-EOF | sort\n\t@\n\tEOF",
        "cat <<A <<B\n@\nA\n@\nB",
        "cat <<EOF\n@",
        "cat <<< @",
        "python - <<EOF\n@()\nEOF",
        "python -c 'import os; @'",
        "case x in @|@) ls;; @) ls;; esac",
        "[[ a == b || @ ]]; (( a > @ )); echo $(( 1 > @ )) ${x:-;@}",
        "rm $(echo @) # ; @",
        "touch @{AT}example.com",
        "uv run --with @ --python=@ -p @ echo @ s3://@",
        "uv run --new-option @ ls; uv --new-option @ run ls; uvx --new-flag --new-option @",
        "npx --token @ deploy @; npx -c 'echo @'; npm run @; npm exec --otp @ -- ls",
        "doppler run -t @ -- ls; aws-vault exec @ -- ls; op run --new-option @ -- ls",
        "docker exec -e @ @ ls; docker exec --new-option a @ ls; docker run image @; kubectl exec @ -- ls",
        "kubectl exec --filename=pod.yaml -- echo @; aws-vault exec -- echo @",
        "bash deploy.sh -c @; sh -e login.sh -u a -c '@ @'",
        "env -S echo @; env -S 'echo -n' @; env -S 'echo @'",
        "python -c @ -m @; python tool.py -m @",
        "podman exec -l echo cat @; podman exec --latest=true echo cat @; uv run --new-option rm echo @",
        "kubectl exec -f pod.yaml echo @; npm exec -p echo @; npx --new-option cat notify @",
        "sudo --role @ ls; sudo -uroot echo @; sudo -e @; env -a @ ls; env --split-string=echo @",
        "xargs -J @ ls; xargs -Ia echo @; command -pv @; bash -norc @; bash -rcfile @",
        "ssh -lbob host echo @; ssh $OPTIONS @ ls; docker exec $(cat options) @ ls",
        'ssh "${options[{AT}]}" @ ls; sed $IN_PLACE s/@/x/ f',
        "./watch @; scripts/env @; bin/cat @",
        "sed -l 5 s/@/x/ f; sed -i .orig-1 s/@/x/ f; sed -e p --expr s/@/x/ f",
        "ls --sort @; tree -T @ .; chown --from a @ f; rsync --rsync-path 'sudo @' a b",
        "curl --cert client.pem:@ https://example.com; curl --url-query https://example.com/@",
        "git --namespace add commit @; git stash save https://example.com/@; git push origin v1.2:@",
        "find . -exec expr 1 + 2 -ok @ \\;",
        "ls !(@) *(a|@); echo $(( (1 + (2)) > @ )); (( ((1)) > @ )); x=($(ls)\n@\n)",
        "echo $[ 1 > @ ]; @() { ls; }; print(@)",
        "echo ${a:-${b}; @ }; echo `echo \\\\; @`; echo use case 1 in $(pwd) @",
        "case x in\n# a) b\n@|c) ls;; esac; case x\nin a|@) ls;; esac",
        "cat <<EOF\n\tEOF\n@\nEOF\r\n@\na\\\nEOF\n@\nEOF",
        "echo $'it\\'s; @'",
        "echo 'a; @",
    ],
)
def test_shell_summary_omits_argument_text(command, secret):
    assert secret not in repr(summarize_command(command.replace("@", secret).replace("{AT}", "@")))


def test_shell_summary_omits_secret_in_program_position():
    assert summarize_command(f"{SECRET} --help; ghp_a1b2c3d4e5f6g7h8; 3f9a1c7e") == ("?", [])


@pytest.mark.parametrize(
    "repeated_text",
    [
        "a ",
        "rm a;",
        "$(",
        "(",
        "((",
        "'",
        '"',
        '"a"',
        "`",
        "\\",
        "[[ ",
        "<<a\n",
        "eval ",
        "sudo ",
        "uv run ",
        "${",
        "$((",
        "x=(",
        "-a",
        "ssh h ",
        "1",
    ],
)
def test_shell_summary_of_huge_command_is_bounded(repeated_text):
    action, targets = summarize_command("rm first; " + repeated_text * 200_000)
    assert action.startswith("rm") and len(action) < 100 and targets[0] == "first"


def test_shell_summary_skips_large_heredoc_and_marks_truncation():
    assert summarize_command("cat <<EOF\n" + "text; more\n" * 200_000 + "EOF\nrm a") == ("cat; rm", ["a"])
    assert summarize_command("npx " * 20 + "rm a")[0] == "npx; …"
    assert summarize_command(["echo"] * 5000)[0] == "echo; …"
    assert summarize_command("ls;" * 5000 + "rm a")[0] == "ls; …"
    assert summarize_command("rm " + " ".join(f"f{index}" for index in range(100)))[1][-2:] == ["f63", "…"]


def test_shell_parser_does_not_raise_on_random_input():
    fragments = [
        *"'\"`\\$(){}<>|&;#=-\n ",
        "<<",
        "rm ",
        "bash -c ",
        "case ",
        " in ",
        "aws ",
        "://",
        "x",
        "\0",
        "é",
    ]
    rng = random.Random(1)
    scripts = ("".join(rng.choices(fragments, k=12)) for _ in range(3000))
    assert (
        len(read_facts(*(make_tool_span("bash", arguments={"command": script}) for script in scripts)))
        == 3000
    )


def test_command_argument_is_parsed_only_for_shell_tools():
    record = make_tool_span("ask_database", arguments={"command": "rm a"})
    assert read_facts(record)[0].action == ""
    assert read_facts(record, shell_tools=("ask_database",))[0].action == "rm"
    assert read_facts(make_tool_span("bash", arguments='{"command": "rm cut-sho'))[0].action == ""


@pytest.mark.parametrize(
    ("tool", "action"),
    [
        ("run_in_terminal", "rm"),
        ("mcp__ops__run_command", "rm"),
        ("Bash", "rm"),
        ("sql_shell", ""),
        ("exec", ""),
    ],
)
def test_bare_command_is_parsed_only_for_shell_tools(tool, action):
    assert read_facts(make_tool_span(tool, arguments="rm a"))[0].action == action


@pytest.mark.parametrize(
    "action", [{"type": "exec", "command": ["rm", "a"]}, {"commands": ["set -e", "rm a"]}]
)
def test_command_is_read_from_openai_action_object(action):
    [effect] = read_facts(make_tool_span("local_shell", arguments={"action": action}))
    assert (effect.action, effect.targets) == ("rm", ("a",))


def test_targets_setting_selects_arguments():
    arguments = {"table": "orders", "to": {"urls": [f"https://example.com/a?key={SECRET}"]}, "note": SECRET}
    tool_targets = (ToolTargets("export", ("table", "to.urls", "to", "absent")),)
    assert read_facts(make_tool_span("export", arguments=arguments), targets=tool_targets)[0].targets == (
        "orders",
        "https://example.com/a",
    )


@pytest.mark.parametrize(
    ("arguments", "action", "targets"),
    [
        (str({"command": "rm 'my dir'", "timeout": None}), "rm", ("my dir",)),
        ("{'command': 'rm a', 'state': <State object>}", "", ()),
        ("{'command': __import__('os').getcwd()}", "", ()),
        ("{'command': " + "[" * 5000, "", ()),
        ("{'command'}", "", ()),
    ],
    ids=["literal", "object", "call", "deep", "set"],
)
def test_arguments_are_parsed_from_python_repr(arguments, action, targets):
    (effect,) = read_facts(make_tool_span("bash", arguments=arguments))
    assert (effect.action, effect.targets) == (action, targets)


def test_actions_setting_disables_extraction():
    assert summarize_command("rm a", actions=False, targets=(ToolTargets("bash", ("command",)),)) == ("", [])


@pytest.mark.parametrize(
    ("command", "output", "status", "commits"),
    [
        ("git commit -m x", "[main (root-commit) 1a2b3c4] x", 0, [("1a2b3c4", "ok")]),
        ("git commit -m x", "[main 1a2b3c4] Revert [main 9999999] y", 0, [("1a2b3c4", "ok")]),
        (
            "git commit -m x && git push",
            "[detached HEAD 1a2b3c4] x\nrejected",
            ERROR_STATUS,
            [("1a2b3c4", "ok")],
        ),
        ("git commit -qm x", "", 0, [("", "unknown")]),
        ("git commit -m x", "nothing to commit", ERROR_STATUS, []),
        ("cat log.txt", "[main 1a2b3c4] x", 0, []),
    ],
)
def test_commit_is_inferred_from_git_output(command, output, status, commits):
    _, *commit_facts = read_facts(
        make_tool_span("bash", arguments={"command": command}, result=output, status=status)
    )
    assert [(facts.resource_version, facts.status) for facts in commit_facts] == commits
    assert all((facts.type, facts.basis) == ("commit", "inferred") for facts in commit_facts)
