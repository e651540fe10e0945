"""The audit answers for real coding agents, from their signed records."""

import pytest

from tests.support import otlp
from tests.support.shared import require_shared_path


def send_files(tenant, *path_parts, omitted_name=""):
    """Send the OTLP requests in a directory of cases/, except the file `omitted_name`."""
    for path in sorted(require_shared_path("cases", *path_parts).iterdir()):
        if path.name not in ("expected.json", omitted_name):
            otlp.post_otlp(
                tenant.server.http,
                path.read_bytes(),
                token=tenant.ingest_token,
                signal="traces" if ".traces." in path.name else "logs",
                content_type=otlp.JSON_CONTENT_TYPE if path.suffix == ".json" else otlp.PROTOBUF_CONTENT_TYPE,
            ).raise_for_status()


def get_effects_by_call(tenant):
    return {effect["call_id"]: effect for effect in tenant.call_operation("audit.effects")}


@pytest.mark.parametrize("name", ["claude-code", "claude-code-traces"])
def test_headless_claude_code_has_no_approver(tenant, name):
    send_files(tenant, "captures", name)
    effects = get_effects_by_call(tenant)
    assert {effect["approver"] for effect in effects.values()} == {""}
    assert len({effect["run_id"] for effect in effects.values()}) == 1
    assert (effects["toolu_s1"]["agent"], effects["toolu_13"]["status"]) == ("general-purpose", "unknown")
    assert effects["toolu_11"]["targets"] == ["s3://mcp-bucket"]
    [deletion] = tenant.call_operation("audit.effects", target="sub/old.txt")
    assert deletion["call_id"] == "toolu_15"


def test_interactive_claude_code_has_approver_and_ends(tenant):
    send_files(tenant, "captures", "claude-code-interactive")
    effects = list(get_effects_by_call(tenant).values())
    assert [bool(effect["approver"]) for effect in effects] == [True, True, False]
    timeline = tenant.get_output("run", "show", effects[0]["run_id"])
    assert ("terminated" in timeline, timeline.count("(standing)"), "activity" in timeline) == (
        True,
        1,
        False,
    )


def test_lost_claude_code_request_is_sequence_gap(tenant):
    send_files(tenant, "captures", "claude-code-interactive", omitted_name="002.logs.pb")
    [finding] = tenant.call_operation("audit.check")[0]["findings"]
    assert (finding["kind"], "20 to 28" in finding["message"]) == ("sequence_gap", True)


def test_killed_claude_code_has_unknown_last_effect(tenant):
    send_files(tenant, "captures", "claude-code-killed")
    [effect] = tenant.run_json("audit", "effects", "--target", "s3://cut-short")
    assert (effect["call_id"], effect["status"]) == ("toolu_03", "unknown")
    assert "s3://cut-short (unknown)" in tenant.get_output("run", "show", effect["run_id"])


def test_gemini_saved_approval_is_standing_and_cancelled_call_is_no_effect(tenant):
    send_files(tenant, "inputs", "gemini-decisions")
    assert {
        effect["run_id"]: (effect["status"], effect["decision"], effect["decisions"][0]["standing"])
        for effect in tenant.call_operation("audit.effects")
    } == {"gem-ok": ("ok", "allow", True), "gem-fail": ("error", "allow", True)}


def test_codex_escalation_missing_source_and_cached_approval(tenant):
    send_files(tenant, "inputs", "codex-decisions")
    effects = get_effects_by_call(tenant)
    assert effects["a"]["status"] == "unknown"
    assert [decision["decided_by"] for decision in effects["n"]["decisions"]] == ["policy", ""]
    [approval] = effects["c"]["decisions"]
    assert (approval["standing"], effects["d"]["decisions"]) == (True, [approval])
