import socket
import threading

import pytest

from tests.support.server import run_spanledger


def test_server_and_token_are_read_from_environment(server, tenant):
    environment = {
        "SPANLEDGER_SERVER": server.console + "/",
        "SPANLEDGER_TOKEN": tenant.create_token("viewer") + "\r\n",
    }
    assert (
        run_spanledger("audit", "key", env=environment).stdout.strip()
        == tenant.call_operation("audit.key")[0]["key"]
    )
    assert (
        server.get_output("audit", "key", env=environment) == server.call_operation("audit.key")[0]["key"]
    )  # --data-dir overrides SPANLEDGER_SERVER


def test_client_explains_invalid_server_or_token(server):
    def get_error_line(url, *token, code):
        (line,) = run_spanledger("audit", "key", "--server", url, *token, code=code).stderr.splitlines()
        return line

    assert "needs a token" in get_error_line(server.console, code=2)
    assert "not known here" in get_error_line(server.console, "--token", "x", code=1)
    assert "is this the console's port?" in get_error_line(server.http, "--token", "x", code=1)
    assert "must be the console's URL" in get_error_line("localhost:4319", "--token", "x", code=2)
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        assert "cannot connect to" in get_error_line(
            f"http://127.0.0.1:{unlistening_socket.getsockname()[1]}", "--token", "x", code=1
        )


def run_against_fake_server(lines, *arguments, is_complete):
    """Run a command that must exit with 1. The server sends `lines`, and ends the body if `is_complete`."""

    def send_response():
        connection, _ = listener.accept()
        with connection:
            headers = (
                b"HTTP/1.1 200 OK\r\ncontent-type: application/x-ndjson\r\ntransfer-encoding: chunked\r\n\r\n"
            )
            connection.sendall(headers + b"%x\r\n%s\r\n" % (len(lines), lines) + b"0\r\n\r\n" * is_complete)
            connection.shutdown(socket.SHUT_WR)
            while connection.recv(4096):
                pass

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=send_response, daemon=True).start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        return run_spanledger(*arguments, "--server", url, "--token", "x", code=1)


def test_client_rejects_response_truncated_between_lines():
    result = run_against_fake_server(b'{"index":1}\n', "audit", "list", "--json", is_complete=False)
    assert "is incomplete" in result.stderr


@pytest.mark.parametrize(("path", "is_complete"), [(b"checkpoint", False), (b"../../planted", True)])
def test_export_writes_nothing_after_truncation_or_path_traversal(tmp_path, path, is_complete):
    response_line = b'{"path":"%s","data":"eA=="}\n' % path
    run_against_fake_server(
        response_line, "audit", "export", tmp_path / "copies/export", is_complete=is_complete
    )
    assert [file_path for file_path in tmp_path.rglob("*") if file_path.is_file()] == []
