"""Start-up, listeners, TLS and shutdown of `spanledger serve`."""

import errno
import shutil
import socket
import ssl
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import grpc
import httpx
import psutil
import pytest
import trustme
from opentelemetry.proto.collector.trace.v1.trace_service_pb2_grpc import TraceServiceStub

from spanledger_server.app import listeners
from tests.support.otlp import export_grpc, make_span, make_tool_span, make_traces, post_otlp
from tests.support.server import EPHEMERAL_PORT_OPTIONS, LocalInstance, wait_until

SPAN_COUNT_QUERY = "SELECT count() AS spans FROM otel_traces"


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("host", ["127.0.0.1", "[::1]"])
def test_every_port_listens_on_both_loopback_addresses(server, tenant, host):
    if host == "[::1]" and not has_ipv6():
        pytest.skip("this machine has no IPv6")
    export_grpc(
        server.grpc.replace("localhost", host), make_traces(make_tool_span()), token=tenant.ingest_token
    )
    post_otlp(
        server.http.replace("localhost", host), make_traces(make_tool_span()), token=tenant.ingest_token
    )
    assert len(tenant.call_operation("audit.list")) == 2
    for probe in ("healthz", "readyz"):
        assert server.client.get(f"{server.console.replace('localhost', host)}/{probe}").text == "ok\n"


def test_listener_binds_localhost_without_ipv6(monkeypatch):
    create_server = socket.create_server

    def create_ipv4_server(address, *, family, **options):
        if family == socket.AF_INET6:
            raise OSError(errno.EADDRNOTAVAIL, "Cannot assign requested address")
        return create_server(address, family=family, **options)

    monkeypatch.setattr(socket, "create_server", create_ipv4_server)
    listener = listeners.Listener("a test", "localhost:0")
    listener.close()
    assert [address.rpartition(":")[0] for address in listener.addresses] == ["127.0.0.1"]


@pytest.mark.parametrize("flag", ["--grpc", "--console"])
def test_serve_reports_port_in_use_in_one_line(server, ledger, flag):
    used_address = server.grpc if flag == "--grpc" else urlsplit(server.console).netloc
    (line,) = ledger.run_command(
        "serve", *EPHEMERAL_PORT_OPTIONS, flag, used_address, code=2
    ).stderr.splitlines()
    assert line.endswith(f"on {used_address}: the port is in use")


def test_second_server_is_refused_without_affecting_first(server):
    result = server.run_command("serve", *EPHEMERAL_PORT_OPTIONS, code=1)
    assert result.stderr == f"error: another server is already using {server.path}\n"
    assert server.call_operation("status")[0]["system"]["server"]["console"] == server.console


def test_data_directory_is_private(server):
    for path in (server.path, server.path / "keys", server.path / "run", server.path / "run/api.sock"):
        assert stat.S_IMODE(path.stat().st_mode) == 0o700


def test_data_directory_with_other_files_keeps_mode_and_rejects_newer_version(tmp_path):
    (tmp_path / "notes.txt").touch()
    tmp_path.chmod(0o755)
    ledger = LocalInstance(tmp_path)
    assert "is not a data directory" in ledger.run_command("audit", "verify", code=2).stderr
    ledger.run_command("tenant", "create", "shop")
    assert [stat.S_IMODE(path.stat().st_mode) for path in (tmp_path, tmp_path / "state")] == [0o755, 0o700]
    (tmp_path / "VERSION").write_text("2\n")
    assert "format version 2" in ledger.run_command("audit", "key", code=3).stderr


def test_sigterm_under_load_exports_acknowledged_spans_and_exits_0(tmp_path):
    ledger = LocalInstance(tmp_path / ("longer-than-a-socket-path-may-be-" * 5))
    acknowledged = []

    def send_until_refused():
        deadline = time.monotonic() + 60
        with httpx.Client(trust_env=False, headers={"content-type": "application/x-protobuf"}) as http_client:
            try:
                while (
                    time.monotonic() < deadline
                    and http_client.post(
                        f"{server.http}/v1/traces", content=make_traces(make_tool_span()).SerializeToString()
                    ).is_success
                ):
                    acknowledged.append(1)
            except httpx.TransportError:
                return

    with ledger.start_server("--keep-all") as server, ThreadPoolExecutor() as pool:
        assert server.run_json("status")[0]["system"]["server"]
        for _ in range(3):
            pool.submit(send_until_refused)
        wait_until(lambda: len(acknowledged) > 30)
        assert server.stop_process() == 0
    (status,) = ledger.run_json("status")
    assert (status["system"]["server"], status["system"]["spool"]["batches"]) == (None, 0)
    assert status["tenants"][0]["received"]["audit_events"] == len(acknowledged)
    assert ledger.query_sql(SPAN_COUNT_QUERY) == [{"spans": len(acknowledged)}]


def test_shutdown_aborts_connection_after_drain_timeout(ledger):
    with (
        ledger.start_server() as server,
        socket.create_connection(("localhost", urlsplit(server.http).port)) as slow_connection,
    ):
        slow_connection.sendall(
            b"POST /v1/traces HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n"
        )
        slow_connection.sendall(b"content-length: 100\r\nexpect: 100-continue\r\n\r\n")
        assert slow_connection.recv(100).startswith(b"HTTP/1.1 100")
        assert server.stop_process() == 0
        assert slow_connection.recv(100) == b""
        assert "Traceback" not in server.log_text


def test_child_processes_exit_with_killed_server_and_commands_still_work(ledger):
    with ledger.start_server() as server:
        export_grpc(
            server.grpc, make_traces(*(make_tool_span() for _ in range(300)))
        )  # large enough for a worker
        children = psutil.Process(server.process.pid).children(recursive=True)
        assert len(children) >= 2
        server.kill_process()
    wait_until(lambda: all(map(has_exited, children)))
    assert ledger.query_sql(SPAN_COUNT_QUERY) == [{"spans": 300}]


def test_ingest_continues_while_clickhouse_is_down(ledger):
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        with ledger.start_server(
            "--clickhouse", f"http://me:hunter2@127.0.0.1:{unlistening_socket.getsockname()[1]}"
        ) as server:
            export_grpc(server.grpc, make_traces(make_tool_span(), make_span()))
            assert server.client.get("/readyz").status_code == 200
            output = server.run_command("report", "usage", code=1).stderr + server.get_output("status")
            assert "ClickHouse" in output and "hunter2" not in output + server.log_text
    assert ledger.query_sql(SPAN_COUNT_QUERY) == [{"spans": 2}]


def test_corrupt_or_missing_log_affects_only_its_tenant(ledger):
    with ledger.start_server() as server:
        healthy, corrupt, missing = (server.create_tenant(name) for name in ("healthy", "corrupt", "missing"))
    for path in (ledger.path / "logs/corrupt").iterdir():
        path.write_bytes(b"not a database" * 1000)
    shutil.rmtree(ledger.path / "logs/missing")
    with ledger.start_server() as server:
        statuses = [
            post_otlp(server.http, make_traces(make_tool_span()), token=tenant.ingest_token).status_code
            for tenant in (healthy, corrupt, missing)
        ]
        assert statuses == [200, 503, 503]
        assert server.client.get("/readyz").status_code == 200
        tenants = server.run_json("status", code=1)[0]["tenants"]
        assert [tenant["name"] for tenant in tenants if tenant["trouble"]] == ["corrupt", "missing"]


def test_tls_listeners_require_trusted_client_certificate(ledger, tmp_path):
    authority = trustme.CA()
    server_certificate, client_certificate = (
        authority.issue_cert("localhost"),
        authority.issue_cert("agent.example.com"),
    )
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    server_certificate.private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    client_certificate.private_key_and_cert_chain_pem.write_to_path(tmp_path / "client.pem")
    ledger.write_settings('tls = { certificate = "../ca.pem", key = "../ca.pem" }')
    assert (
        "not a PEM certificate and its unencrypted key"
        in ledger.run_command("serve", *EPHEMERAL_PORT_OPTIONS, code=2).stderr
    )
    ledger.write_settings(
        'tls = { certificate = "../server.pem", key = "../server.pem", client_ca = "../ca.pem" }'
    )

    def post_over_http(certificate):
        context = ssl.create_default_context(cafile=tmp_path / "ca.pem")
        if certificate:
            certificate.configure_cert(context)
        with httpx.Client(verify=context, trust_env=False) as http:
            return http.post(f"{server.http}/v1/traces", json={}).status_code

    def export_over_grpc(certificate):
        key_and_chain = (
            (certificate.private_key_pem.bytes(), certificate.cert_chain_pems[0].bytes())
            if certificate
            else ()
        )
        credentials = grpc.ssl_channel_credentials(authority.cert_pem.bytes(), *key_and_chain)
        with grpc.secure_channel(server.grpc, credentials, [("grpc.enable_http_proxy", 0)]) as channel:
            TraceServiceStub(channel).Export(make_traces(make_tool_span("over-tls")), timeout=20)

    with ledger.start_server() as server:
        assert post_over_http(client_certificate) == 200
        export_over_grpc(client_certificate)
        for untrusted_certificate in (None, trustme.CA().issue_cert("agent.example.com")):
            with pytest.raises(httpx.TransportError):
                post_over_http(untrusted_certificate)
            with pytest.raises(grpc.RpcError):
                export_over_grpc(untrusted_certificate)
        auditor, ca_options = (
            server.make_remote_runner(server.create_token("auditor")),
            ("--ca-cert", tmp_path / "ca.pem"),
        )
        rows = auditor.run_json("audit", "list", *ca_options, "--client-cert", tmp_path / "client.pem")
        assert [row["tool"] for row in rows] == ["over-tls"]
        assert auditor.run_command("audit", "list", *ca_options, code=1).stdout == ""
        assert "certificate verify failed" in auditor.run_command("audit", "list", code=1).stderr
