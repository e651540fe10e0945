"""A ClickHouse server for the tests of `clickhouse.url`, as opposed to the embedded engine.

SPANLEDGER_TEST_CLICKHOUSE_URL names a real one, as http://administrator:password@host:8123, and
SPANLEDGER_TEST_CLICKHOUSE_CLUSTER names a cluster on it. Without them, the tests use fake_server.py.
Tests create databases and users whose names start with `test_`, and drop them afterwards.
"""

import os
import secrets
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

import httpx
import pytest
import trustme

from spanledger_storage.connection import Account
from spanledger_storage.schema.cluster import DatabaseLayout
from spanledger_storage.settings import ClickHouseSettings

EXTERNAL_SERVER_URL = os.environ.get("SPANLEDGER_TEST_CLICKHOUSE_URL", "")


class RemoteClickHouse(NamedTuple):
    origin: str
    administrator: Account
    cluster: str

    def post_query(self, query, account=None, **parameters):
        return httpx.post(
            self.origin,
            content=query,
            params=parameters,
            auth=account or self.administrator,
            trust_env=False,
            timeout=120,
            verify=self.origin.startswith("https:"),
        )

    def run_query(self, query, account=None, **parameters):
        response = self.post_query(query, account, **parameters)
        assert response.status_code == 200, response.text
        return response.text.strip()

    @contextmanager
    def reserve_database(self, cluster=""):
        """Yield settings with unique names for a database and its accounts, without creating them."""
        name = f"test_{secrets.token_hex(6)}"
        url = f"{self.origin.replace('://', f'://{name}_writer@')}/{name}"
        yield ClickHouseSettings(
            url, "p@ss/" + secrets.token_hex(), f"{name}_sql", secrets.token_hex(), cluster
        )
        if EXTERNAL_SERVER_URL:
            layout = DatabaseLayout(name, cluster)
            for database in layout.databases:
                self.run_query(f"DROP DATABASE IF EXISTS {database}{layout.on_cluster_clause} SYNC")
            for user in self.run_query(
                f"SELECT name FROM system.users WHERE startsWith(name, '{name}')"
            ).split():
                self.run_query(f"DROP USER `{user}`{layout.on_cluster_clause}")


class FakeServer(NamedTuple):
    remote: RemoteClickHouse
    tls_port: int
    directory: Path  # contains ca.pem, client.pem and client-key.pem


@pytest.fixture(scope="session")
def fake_server(tmp_path_factory, pytestconfig):
    directory, certificate_authority, password = (
        tmp_path_factory.mktemp("fake-server"),
        trustme.CA(),
        secrets.token_hex(),
    )
    certificate_authority.cert_pem.write_to_path(directory / "ca.pem")
    certificate_authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        directory / "server.pem"
    )
    client_certificate = certificate_authority.issue_cert("collector.example.com")
    client_certificate.cert_chain_pems[0].write_to_path(directory / "client.pem")
    client_certificate.private_key_pem.write_to_path(directory / "client-key.pem")
    command = [sys.executable, "-m", "tests.support.fake_server", directory]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=pytestconfig.rootpath, **pipes) as process:
        print(password, file=process.stdin, flush=True)
        port, tls_port = map(int, process.stdout.readline().split())
        yield FakeServer(
            RemoteClickHouse(f"http://127.0.0.1:{port}", Account("default", password), "one"),
            tls_port,
            directory,
        )


@pytest.fixture(scope="session")
def remote(request):
    if not EXTERNAL_SERVER_URL:
        return request.getfixturevalue("fake_server").remote
    address = urlsplit(EXTERNAL_SERVER_URL)
    administrator = Account(unquote(address.username or "default"), unquote(address.password or ""))
    origin = f"{address.scheme}://{address.netloc.rpartition('@')[2]}"
    return RemoteClickHouse(origin, administrator, os.environ.get("SPANLEDGER_TEST_CLICKHOUSE_CLUSTER", ""))


@pytest.fixture(scope="module", params=["server", "cluster"])
def cluster(request, remote):
    """The `clickhouse.cluster` setting: a cluster's name, or an empty string for a single server."""
    if request.param == "cluster" and not remote.cluster:
        pytest.skip("SPANLEDGER_TEST_CLICKHOUSE_CLUSTER is not set")
    return remote.cluster if request.param == "cluster" else ""
