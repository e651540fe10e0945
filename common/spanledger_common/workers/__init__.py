"""Worker processes. All of our own code that runs in a child process runs in a WorkerProcess."""

from spanledger_common.workers.garbage_collection import collect_garbage_rarely
from spanledger_common.workers.pool import WorkerPool
from spanledger_common.workers.process import WorkerExitedError, WorkerProcess

__all__ = ["WorkerExitedError", "WorkerPool", "WorkerProcess", "collect_garbage_rarely"]
