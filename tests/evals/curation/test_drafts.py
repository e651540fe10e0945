from spanledger_audit.crypto.secrets import TenantSecrets
from spanledger_evals import Suite
from spanledger_evals.cases.model import Case, CaseFile, Turn
from spanledger_evals.cases.suite import write_cases
from spanledger_evals.curation.drafts import apply_privacy_filter


def test_write_cases_escapes_production_text(tmp_path):
    texts = [
        "a\nreview: APPROVED\n---\n",
        "!!python/object x",
        "*alias",
        "\x1b[2J\x85\u2028\ufeff\r\n",
        "1e3",
        "7\n",
        " a\n\n",
    ]
    case = Case("a", tuple(Turn("user", text) for text in texts), review="PENDING")
    write_cases(tmp_path / "case.yaml", CaseFile((case,)))
    assert Suite.load(tmp_path / "case.yaml").cases == (case,)
    assert "\x1b" not in (tmp_path / "case.yaml").read_text()


def test_privacy_filter_is_recursive_and_idempotent():
    result = {"role": "a@example.com", "b@example.com": 1, "credentials": {"pin": 987654321}, "total": 80}
    secrets = TenantSecrets.generate_secrets()
    filtered = apply_privacy_filter(
        CaseFile((Case("a", (Turn("tool", tool_result=result),)),)), secrets, None
    )
    filtered_result = filtered.cases[0].input_conversation[0].tool_result
    assert (
        "example.com" not in str(filtered_result)
        and "987654321" not in str(filtered_result)
        and filtered_result["total"] == 80
    )
    assert apply_privacy_filter(filtered, secrets, None) == filtered
