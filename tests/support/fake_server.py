"""A fake ClickHouse server: chdb behind the embedded engine's HTTP server, with accounts, TLS and a cluster.

The engine itself enforces grants and row policies (by EXECUTE AS), and runs Distributed tables. It has no DDL
queue and cannot start a replica, so the cluster is one node, ON CLUSTER is dropped, and replicated engines
are kept only in a database whose name starts with `replicated`, where tables can be created but not written.

Run as `python -m tests.support.fake_server DIRECTORY`, with the administrator's password on standard input.
"""

import base64
import hashlib
import os
import re
import socket
import ssl
import sys
import threading
from contextlib import closing, contextmanager
from pathlib import Path
from typing import override

sys.modules["pyarrow"] = None  # chdb imports it if it can, and the engine does not use it

from chdb import _chdb  # noqa: E402

from spanledger_storage.embedded.engine import EmbeddedEngine  # noqa: E402
from spanledger_storage.embedded.http_server import EngineHttpServer  # noqa: E402

CONFIG = """<clickhouse>
    <timezone>UTC</timezone>
    <zookeeper><implementation>testkeeper</implementation></zookeeper>
    <macros><shard>1</shard><replica>a</replica></macros>
    <tcp_port>{port}</tcp_port>
    <remote_servers><one><shard><replica><host>127.0.0.1</host><port>{port}</port></replica></shard></one></remote_servers>
    <user_directories><users_xml><path>users.xml</path></users_xml><memory/></user_directories>
    <access_control_improvements>
        <allow_impersonate_user>1</allow_impersonate_user>
        <select_from_system_db_requires_grant>1</select_from_system_db_requires_grant>
    </access_control_improvements>
</clickhouse>"""
USERS = """<clickhouse><profiles><default/></profiles><users><default>
    <password/><networks><ip>127.0.0.1</ip></networks><access_management>1</access_management>
</default></users></clickhouse>"""
IDENTITY = re.compile(r"ALTER USER `(.+?)`.* IDENTIFIED WITH sha256_hash BY '(\w+)' SALT '(\w+)'")
REPLICATED = re.compile(r"Replicated(\w+)\('/clickhouse/tables/[^/]+/(?!replicated)[^']*', '[^']*'(?:, )?")

request_state = threading.local()
password_hashes = {}


def hash_password(text):
    return hashlib.sha256(text.encode()).hexdigest()


class AccountEngine(EmbeddedEngine):
    def __init__(self):
        self._primary_connection = _chdb.connect("data?config-file=config.xml")

    @override
    def execute_query(self, context, statement, output_format):
        with self._open_connection(context) as connection:
            if " ON CLUSTER 'one'" in statement:
                connection.query(
                    "SELECT formatQuery({text:String})",
                    params={"text": statement.replace("\\", "\\\\").replace("\n", " ")},
                )
            local_statement = REPLICATED.sub(r"\1(", statement.replace(" ON CLUSTER 'one'", ""))
            result = connection.query(local_statement, output_format, params=context.parameters)
        if match := IDENTITY.match(statement):
            password_hashes[match[1]] = match[2], match[3]
        return result

    @override
    @contextmanager
    def _open_connection(self, context):
        with closing(_chdb.connect("data")) as connection:
            if request_state.user != "default":
                connection.query(f"EXECUTE AS `{request_state.user}`")
            if context.database:
                connection.query(f"USE `{context.database}`")
            settings = {"async_insert": 0, **context.settings, "readonly": int(context.read_only)}
            connection.query("SET " + ", ".join(f"{name} = '{value}'" for name, value in settings.items()))
            yield connection


class AccountHttpServer(EngineHttpServer):
    @override
    def authenticate_request(self, request):
        credentials = base64.b64decode(request.headers.get("Authorization", "").removeprefix("Basic "))
        request_state.user, _, password = credentials.decode().partition(":")
        expected, salt = password_hashes.get(request_state.user, ("", ""))
        return hash_password(password + salt) == expected


def main():
    os.chdir(sys.argv[1])
    password_hashes["default"] = hash_password(sys.stdin.readline().strip()), ""
    reserved_socket = socket.create_server(
        ("127.0.0.1", 0)
    )  # the node's own address, to which it never connects
    Path("config.xml").write_text(CONFIG.format(port=reserved_socket.getsockname()[1]))
    Path("users.xml").write_text(USERS)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile="ca.pem")
    tls.load_cert_chain("server.pem")
    tls.verify_mode = ssl.CERT_REQUIRED
    plain, secure = (socket.create_server(("127.0.0.1", 0)) for _ in range(2))
    ports = [listener.getsockname()[1] for listener in (plain, secure)]
    engine = AccountEngine()
    for listener in (plain, tls.wrap_socket(secure, server_side=True)):
        server = AccountHttpServer(listener, "", engine)
        threading.Thread(target=server.serve_forever, daemon=True).start()
    print(*ports, flush=True)
    sys.stdin.read()
    os._exit(0)


if __name__ == "__main__":
    main()
