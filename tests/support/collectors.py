"""Several collectors on loopback that share one ClickHouse."""

import secrets
import socket
from contextlib import ExitStack

from tests.support.server import LocalInstance


class CollectorCluster:
    """Each collector keeps its console port and its data directory across restarts."""

    def __init__(self, directory, clickhouse_url, collector_count=2, settings=""):
        with ExitStack() as stack:
            listeners = [
                stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(collector_count)
            ]
            self.addresses = [f"127.0.0.1:{listener.getsockname()[1]}" for listener in listeners]
        self.urls = [f"http://{address}" for address in self.addresses]
        self.directory, self.servers, self._exit_stack = directory, {}, ExitStack()
        (directory / "secret").write_text(secrets.token_hex(32) + "\n")
        for index, url in enumerate(self.urls):
            LocalInstance(directory / str(index)).write_settings(
                f"{settings}\n[intake]\nworkers = 0\n[clickhouse]\nurl = {clickhouse_url!r}\n"
                f"[collectors]\nurls = {self.urls}\nown = {url!r}\nsecret_file = '../secret'\n"
            )

    def __enter__(self):
        return self

    def __exit__(self, *exception_info):
        self._exit_stack.__exit__(*exception_info)

    def __iter__(self):
        return iter(self.servers.values())

    def start_collector(self, index):
        server = LocalInstance(self.directory / str(index)).start_server("--console", self.addresses[index])
        self.servers[index] = self._exit_stack.enter_context(server)
        return server
