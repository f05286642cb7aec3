"""A dictionary whose memory stays flat, for bookkeeping that grows with the number of files."""

import json
import os
import sqlite3
import threading
import weakref
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any, TypeVar

from upsnet.errors import UpsnetError

V = TypeVar("V")

_CACHE_KILOBYTES = 256
_KEYS_AT_A_TIME = 500


class DiskDict(MutableMapping[str, V]):
    """Keeps its order like a `dict`. What outgrows a small cache goes to a temporary file, which no crash leaves.

    Values are stored as JSON, with paths as text, and `restore` rebuilds one from that. Threads may share it, and keys
    that a loop has reached may be deleted.
    """

    def __init__(self, restore: Callable[[Any], V] = lambda value: value) -> None:
        self._restore, self._lock = restore, threading.Lock()
        self._database = sqlite3.connect("", isolation_level=None, check_same_thread=False)
        weakref.finalize(self, self._database.close)
        self._database.executescript(
            f"PRAGMA journal_mode = OFF; PRAGMA cache_size = -{_CACHE_KILOBYTES};"
            "CREATE TABLE items (key BLOB UNIQUE, value TEXT)"
        )

    def __getitem__(self, key: str) -> V:
        for (value,) in self._run("SELECT value FROM items WHERE key = ?", _encoded(key)):
            return self._restore(json.loads(value))
        raise KeyError(key)

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and bool(self._run("SELECT 1 FROM items WHERE key = ?", _encoded(key)))

    def __setitem__(self, key: str, value: V) -> None:
        statement = "INSERT INTO items VALUES (?, ?) ON CONFLICT (key) DO UPDATE SET value = excluded.value"
        self._run(statement, _encoded(key), json.dumps(value, default=os.fspath))

    def __delitem__(self, key: str) -> None:
        if key not in self:
            raise KeyError(key)
        self._run("DELETE FROM items WHERE key = ?", _encoded(key))

    def __iter__(self) -> Iterator[str]:
        return self._keys("rowid")

    def __len__(self) -> int:
        return self._run("SELECT count(*) FROM items")[0][0]

    def __bool__(self) -> bool:
        return bool(self._run("SELECT 1 FROM items LIMIT 1"))

    def sorted(self) -> Iterator[str]:
        """Yield the keys in ascending order."""
        return self._keys("key")

    def _keys(self, order: str) -> Iterator[str]:
        statement = f"SELECT {order}, key FROM items WHERE {order} > ? ORDER BY {order} LIMIT {_KEYS_AT_A_TIME}"
        last = 0  # SQLite puts numbers before all keys
        while rows := self._run(statement, last):
            last = rows[-1][0]
            yield from (key.decode(errors="surrogatepass") for _, key in rows)

    def _run(self, statement: str, *values: object) -> list[Any]:
        try:
            with self._lock:
                return self._database.execute(statement, values).fetchall()
        except sqlite3.OperationalError as error:
            raise UpsnetError(
                f"A temporary file cannot be written ({error}). Set TMPDIR to a folder with room."
            ) from error


def _encoded(key: str) -> bytes:
    return key.encode(errors="surrogatepass")  # a file's name may hold any bytes
