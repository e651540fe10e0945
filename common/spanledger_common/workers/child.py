"""The child's side of a worker process, run as `python child.py NAME SOCKET_FD NICENESS`."""

import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

lazy from spanledger_common.errors import SpanledgerError  # resolved once sys.path is the parent's


def main() -> None:
    # A service manager signals every process of the service, and the parent still needs its workers.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    connection: Connection[Any, Any] = Connection(int(sys.argv[2]))
    os.nice(int(sys.argv[3]))
    try:
        sys.path[:] = connection.recv()
        create_handler, arguments = connection.recv()
        handler = create_handler(*arguments)
        while True:
            _handle_call(connection, handler)
    except EOFError, ConnectionError:
        os._exit(1)
    except Exception:
        traceback.print_exc()
        os._exit(1)  # the socket closes with the process, so the parent sees this exit status


def _handle_call(connection: Connection[Any, Any], handler: Callable[..., object]) -> None:
    request, payload_count = connection.recv()
    try:
        reply = handler(request, *(connection.recv_bytes() for _ in range(payload_count)))
    except SpanledgerError as error:
        reply = error.with_traceback(None)
    connection.send(reply)


def _exit_with_parent() -> None:
    """Exit as soon as the parent closes our standard input, even in the middle of a call."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    main()
