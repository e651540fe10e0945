from tests.support.server import run_spanledger


def test_demo_prints_every_step_and_leaves_no_files(tmp_path):
    environment = {
        "TMPDIR": str(tmp_path),
        "SPANLEDGER_DATA_DIR": str(tmp_path / "mine"),
        "OTEL_SDK_DISABLED": "true",
    }
    output = run_spanledger("demo", env=environment, cwd=tmp_path).stdout
    expected_fragments = [
        "by reviewer@example.com",
        "aws s3 rb s3://old-reports",
        "OK: ",
        "FAILED: ",
        "execute_tool shell",
        "1798",
        "Version: 2.4.0",
        "apply_patch failed with PatchFormatError",
        "/sign-in?code=",
    ]
    offsets = [output.index(fragment) for fragment in expected_fragments]
    assert offsets == sorted(offsets)
    assert list(tmp_path.iterdir()) == []
