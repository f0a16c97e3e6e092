"""Worker processes of a sweep. A worker exits when its parent process does."""

__lazy_modules__ = ["flatstep.experiments.sweeps.trial_runner"]

import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Collection, Generator, Iterable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

from flatstep.errors import InputError, SkippedStepWarning
from flatstep.experiments.allocator import configure_allocator
from flatstep.experiments.sweeps.trial_runner import TrialRunner

# These take seconds to import, so the fork server imports them once for all workers.
PRELOADED_MODULES = ["flatstep.experiments.sweeps.trial_runner", "torch._dynamo"]
_SHUTDOWN_TIMEOUT_SECONDS = 5


class WorkerDiedError(InputError):
    """A worker process terminated, typically by running out of memory or crashing in a model."""


class Worker:
    """A connection to a process that executes the methods of a `TrialRunner`, one call at a time.

    The calls of several workers that share a process are interleaved.
    """

    def __init__(self, process: BaseProcess, connection: Connection) -> None:
        self._process, self._connection = process, connection
        self._is_busy = True  # until its first result, the process may still be starting

    def submit_call(self, method_name: str, *arguments: Any) -> None:
        """Start a call of a `TrialRunner` method, without waiting for its result."""
        self._is_busy = True
        with suppress(ConnectionError):  # receive_result reports a dead worker
            self._connection.send((method_name, arguments))

    def receive_result(self) -> Any:
        """Wait for the submitted call. Return its result, or raise its exception."""
        try:
            result = self._connection.recv()
        except (EOFError, ConnectionError):
            self._process.join()
            raise WorkerDiedError(
                f"A worker exited with status {self._process.exitcode}."
            ) from None
        self._is_busy = False
        if isinstance(result, Exception):
            raise result
        return result

    def call_method(self, method_name: str, *arguments: Any) -> Any:
        """Call a `TrialRunner` method synchronously."""
        self.submit_call(method_name, *arguments)
        return self.receive_result()

    def close(self) -> None:
        """Kill the process. This is safe at any time, because all writes are atomic."""
        self._process.kill()
        self._process.join()
        self._connection.close()


def start_workers(count: int = 1) -> list[Worker]:
    """Start one process, and return `count` workers that share it."""
    # Windows has no fork. On macOS, system frameworks such as Metal are not fork-safe.
    start_method = "spawn" if sys.platform in ("win32", "darwin") else "forkserver"
    context: Any = multiprocessing.get_context(start_method)
    context.set_forkserver_preload(PRELOADED_MODULES)
    connections, child_ends = zip(*(context.Pipe() for _ in range(count)), strict=True)
    process = context.Process(target=_serve_connections, args=(child_ends, dict(os.environ)))
    process.start()
    for child_end in child_ends:
        child_end.close()
    return [Worker(process, connection) for connection in connections]


def shutdown_workers(workers: Collection[Worker]) -> None:
    """Stop all `workers`. Idle ones may first exit normally, which releases their semaphores."""
    try:
        busy_processes = {worker._process for worker in workers if worker._is_busy}
        idle_workers = [worker for worker in workers if worker._process not in busy_processes]
        for worker in idle_workers:
            worker._connection.close()
        deadline = time.monotonic() + _SHUTDOWN_TIMEOUT_SECONDS
        for worker in idle_workers:
            worker._process.join(max(0, deadline - time.monotonic()))
    finally:
        for worker in workers:
            worker.close()


def wait_for_workers(workers: Iterable[Worker], timeout: float) -> list[Worker]:
    """Wait up to `timeout` seconds, and return the workers that have a result or have died."""
    by_connection: dict[Any, Worker] = {worker._connection: worker for worker in workers}
    return [by_connection[connection] for connection in wait(list(by_connection), timeout)]


def _serve_connections(connections: Iterable[Connection], environment: dict[str, str]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent process handles Ctrl-C
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    os.environ.update(environment)  # the fork server's environment may be stale
    configure_allocator()
    # Interleaved runs restore the warning filters out of order, so each must start with this one.
    warnings.simplefilter("ignore", SkippedStepWarning)
    runner, idle_connections = TrialRunner(), list(connections)
    calls: dict[Any, Iterator[None]] = {}
    with suppress(EOFError, ConnectionError):
        while True:
            for connection in (
                wait(idle_connections, 0 if calls else None) if idle_connections else ()
            ):
                idle_connections.remove(connection)  # type: ignore[arg-type]
                calls[connection] = _serve_call(runner, connection)
            for connection, call in list(calls.items()):
                try:
                    next(call)
                except StopIteration:
                    del calls[connection]
                    idle_connections.append(connection)


def _serve_call(runner: "TrialRunner", connection: Any) -> Iterator[None]:
    """Execute the next call on `connection`, and yield whenever the method does."""
    method_name, arguments = connection.recv()
    try:
        result = getattr(runner, method_name)(*arguments)
        if isinstance(result, Generator):
            result = yield from result
    except (InputError, OSError) as error:
        result = error
    except Exception:  # probably raised by the user's model, so include the traceback
        result = InputError(traceback.format_exc().rstrip())
    connection.send(result)


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
