"""The state that a sweep's processes share: the Optuna storage and inter-process locks.

A lock is released when its holder dies. A running trial whose lock is free was therefore
interrupted, and can be resumed immediately, without the timeout that a heartbeat would require.
"""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Protocol

import sqlalchemy
from filelock import FileLock, Timeout
from optuna.exceptions import StorageInternalError
from optuna.storages import RDBStorage

from flatstep.errors import InputError
from flatstep.experiments.sweeps.spec import compute_digest

STORAGE_LOCK_NAME = "turn"
"""The lock that guards every access to the storage. All versions must use the same name."""


class LockUnavailableError(Exception):
    """Another process holds the lock."""


class LockManager(Protocol):
    """A set of named inter-process locks."""

    def acquire_lock(self, name: str, *, blocking: bool = True) -> AbstractContextManager[object]:
        """Hold the lock `name`. If `blocking` is false, this may raise `LockUnavailableError`."""


@contextmanager
def open_storage(url: str | None, directory: Path) -> Iterator[tuple[RDBStorage, LockManager]]:
    """Open the PostgreSQL database `url`, or by default the SQLite file in `directory`.

    Raises:
        InputError: If the driver is missing, or a database operation fails within the context.
    """
    sqlite_path = str(directory.absolute() / "optuna.db")
    address = parse_storage_url(url) or sqlalchemy.URL.create("sqlite", database=sqlite_path)
    try:
        with ExitStack() as stack:
            locks: LockManager = _FileLockManager(directory / ".locks")
            if url:
                engine = sqlalchemy.create_engine(address, isolation_level="AUTOCOMMIT")
                stack.callback(engine.dispose)
                locks = _AdvisoryLockManager(stack.enter_context(engine.connect()))
            with locks.acquire_lock(STORAGE_LOCK_NAME):  # concurrent table creation would fail
                storage = RDBStorage(address.render_as_string(hide_password=False))
            stack.callback(storage.engine.dispose)
            yield storage, locks
    except ImportError as error:
        raise InputError('--storage requires a driver: pip install "psycopg[binary]"') from error
    except (sqlalchemy.exc.DBAPIError, StorageInternalError) as error:
        cause = getattr(error, "orig", None) or getattr(error.__cause__, "orig", error)
        hint = "" if url else " If it is corrupt, delete it: a grid reuses its existing runs."
        # Omit the URL, which may contain a password.
        raise InputError(
            f"Cannot use the sweep's storage {address.database}: {cause}.{hint}"
        ) from None


def parse_storage_url(url: str | None) -> sqlalchemy.URL | None:
    """Parse the value of ``--storage``, or raise InputError if it is not a PostgreSQL URL."""
    if url is None:
        return None
    if re.search("://[^:/]*:[^@]*@.*@", url):  # the rest of the password would become the host
        raise InputError("--storage contains a second @. In the password, write each @ as %40.")
    try:
        address = sqlalchemy.make_url(url)
    except (sqlalchemy.exc.ArgumentError, ValueError):
        address = None
    if address is None or address.get_backend_name() not in ("postgres", "postgresql"):
        raise InputError("--storage must be a URL such as postgresql://user@host/database.")
    return address.set(drivername="postgresql+psycopg")


class _FileLockManager:
    def __init__(self, directory: Path) -> None:
        self._directory = directory

    @contextmanager
    def acquire_lock(self, name: str, *, blocking: bool = True) -> Iterator[None]:
        self._directory.mkdir(parents=True, exist_ok=True)
        path = self._directory / compute_digest(name)
        try:
            lock = FileLock(path).acquire(blocking=blocking, poll_interval=0.01)
        except Timeout:
            raise LockUnavailableError from None
        with lock:
            yield


class _AdvisoryLockManager:
    def __init__(self, connection: sqlalchemy.Connection) -> None:
        self._connection = connection
        # With these keepalives, the server releases an unreachable client's locks within a minute.
        for setting, value in {"idle": 30, "interval": 10, "count": 3}.items():
            connection.exec_driver_sql(f"SET tcp_keepalives_{setting} = {value}")

    @contextmanager
    def acquire_lock(self, name: str, *, blocking: bool = True) -> Iterator[None]:
        functions, key = sqlalchemy.func, sqlalchemy.func.hashtextextended(f"flatstep {name}", 0)
        acquire = functions.pg_advisory_lock if blocking else functions.pg_try_advisory_lock
        if self._connection.scalar(sqlalchemy.select(acquire(key))) is False:
            raise LockUnavailableError
        try:
            yield
        finally:
            if not self._connection.invalidated:
                self._connection.execute(sqlalchemy.select(functions.pg_advisory_unlock(key)))
