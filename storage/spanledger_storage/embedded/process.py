"""The entry point of the engine's worker process."""

import fcntl
import os
import shutil
import socket
import sys
from collections.abc import Callable
from pathlib import Path

# The parent imports this module to pickle `create_engine_handler`, and must not load chdb.
lazy from spanledger_storage.embedded.engine import EmbeddedEngine
lazy from spanledger_storage.embedded.http_server import EngineHttpServer

PRIVATE_UMASK = 0o077


def create_engine_handler(directory: Path, listener_fd: int, password: str) -> Callable[[object], None]:
    """Open the engine in `directory`, and return a handler that serves HTTP on `listener_fd` until killed."""
    os.umask(PRIVATE_UMASK)
    # Blocks while the engine of a parent that was just killed is still exiting.
    fcntl.flock(os.open(directory, os.O_RDONLY), fcntl.LOCK_EX)
    temporary_directory = directory / "tmp"
    shutil.rmtree(temporary_directory, ignore_errors=True)
    temporary_directory.mkdir()
    os.environ["TMPDIR"] = str(temporary_directory)
    os.chdir(directory)

    # chdb imports pyarrow and NumPy if it can, and the engine uses neither.
    sys.modules["pyarrow"] = None  # type: ignore[assignment]
    server = EngineHttpServer(socket.socket(fileno=listener_fd), password, EmbeddedEngine())
    return lambda _request: server.serve_forever()
