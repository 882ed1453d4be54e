"""A Django cache backend whose `get_or_set` neither stampedes nor goes stale, and `atomic`."""

import dataclasses
import pickle
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from asgiref.sync import sync_to_async
from django.core.cache import caches
from django.core.cache.backends.base import DEFAULT_TIMEOUT, BaseCache
from django.core.exceptions import ImproperlyConfigured
from django.db import transaction

from ._keeper import log
from ._options import MAX_TTL
from ._runtime import run
from ._settings import Command, listed, millis
from ._writes import Update
from .blocking import Cache, Client
from .errors import NotInvalidated

_INCREMENT = "return redis.call('exists', KEYS[1]) == 1 and {redis.call('incrby', KEYS[1], ARGV[1]), redis.call('get', KEYS[1])}"


class _Pickle:
    """As Django's Redis backend has it: integers stay text, so that `incr` is atomic."""

    def encode(self, value: Any) -> bytes:
        return (
            str(value).encode()
            if type(value) is int
            else pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        )

    def decode(self, data: bytes) -> Any:
        return pickle.loads(data) if data.startswith(pickle.PROTO) else int(data)


_caches: dict[str, Cache] = {}
"""Django makes a backend for each thread, and all of them share these."""


def _new_cache(location: str | Iterable[str], options: dict[str, Any]) -> Cache:
    if "ttl" in options:
        raise ImproperlyConfigured("give Ringkeep's cache a TIMEOUT, and no ttl in its OPTIONS")
    names = ("user", "password", "tls_ca", "namespace")
    client = Client(location, **{name: options.pop(name) for name in names if name in options})
    cache = client.cache(options.pop("cache_namespace", None), **{"codec": _Pickle(), **options})
    cache._options = dataclasses.replace(cache._options, _caches_none=True)
    return cache


class RingkeepCache(BaseCache):
    def __init__(self, location: str | Iterable[str], params: dict[str, Any]) -> None:
        super().__init__(params)
        options = dict(params.get("OPTIONS", {}))
        name = repr((location, options))
        self._cache = _caches.get(name) or _caches.setdefault(name, _new_cache(location, options))
        self._codec = self._cache._options.codec

    def _key(self, key: Any, version: int | None) -> str:
        return self.make_and_validate_key(key, version=version)

    def _ttl(self, timeout: Any) -> float:
        timeout = self.default_timeout if timeout is DEFAULT_TIMEOUT else timeout
        return float(MAX_TTL // 2 if timeout is None else max(timeout, 0))

    def _execute(self, *commands: Command) -> Any:
        only_reads = commands[0][0] in ("MGET", "EXISTS")
        session = self._cache._cluster.blocking
        return run(session.execute(self._cache.namespace, commands, only_reads=only_reads))

    def _set_command(self, key: str, value: Any, timeout: Any) -> Command:
        ttl = self._ttl(timeout)
        return (
            "SET",
            key,
            self._codec.encode(value),
            *(("PX", millis(ttl)) if ttl else ("PXAT", 1)),
        )

    def get_or_set(
        self, key: Any, default: Any, timeout: Any = DEFAULT_TIMEOUT, version: int | None = None
    ) -> Any:
        load = default if callable(default) else lambda: default
        if ttl := self._ttl(timeout):
            return self._cache.get_or_load(self._key(key, version), load, ttl=ttl)
        found = self.get_many([key], version)
        return found[key] if found else load()

    async def aget_or_set(
        self, key: Any, default: Any, timeout: Any = DEFAULT_TIMEOUT, version: int | None = None
    ) -> Any:
        ttl, cache = self._ttl(timeout), self._cache
        if not ttl:
            return await sync_to_async(self.get_or_set)(key, default, timeout, version)
        load = sync_to_async(default if callable(default) else lambda: default)
        return await cache._get_or_load(
            cache._cluster.in_loop(), self._key(key, version), load, {"ttl": ttl}
        )

    def add(
        self, key: Any, value: Any, timeout: Any = DEFAULT_TIMEOUT, version: int | None = None
    ) -> bool:
        return bool(
            self._execute((*self._set_command(self._key(key, version), value, timeout), "NX"))
        )

    def get(self, key: Any, default: Any = None, version: int | None = None) -> Any:
        return self.get_many([key], version).get(key, default)

    def get_many(self, keys: Iterable[Any], version: int | None = None) -> dict[Any, Any]:
        keys = list(keys)
        values = self._execute(("MGET", *(self._key(key, version) for key in keys))) if keys else []
        found = {}
        for key, data in zip(keys, values, strict=True):
            # What cannot be decoded is a miss.
            with suppress(Exception):
                found.update({} if data is None else {key: self._codec.decode(data)})
        return found

    def set(
        self, key: Any, value: Any, timeout: Any = DEFAULT_TIMEOUT, version: int | None = None
    ) -> None:
        self._execute(self._set_command(self._key(key, version), value, timeout))

    def set_many(
        self, data: dict[Any, Any], timeout: Any = DEFAULT_TIMEOUT, version: int | None = None
    ) -> list[Any]:
        sets = [
            self._set_command(self._key(key, version), value, timeout)
            for key, value in data.items()
        ]
        self._execute(("MULTI",), *sets, ("EXEC",))
        return []

    def touch(self, key: Any, timeout: Any = DEFAULT_TIMEOUT, version: int | None = None) -> bool:
        return bool(self._execute(("PEXPIRE", self._key(key, version), millis(self._ttl(timeout)))))

    def has_key(self, key: Any, version: int | None = None) -> bool:
        return bool(self._execute(("EXISTS", self._key(key, version))))

    def incr(self, key: Any, delta: int = 1, version: int | None = None) -> int:
        # Lua's numbers are floats, so the result is read as text.
        result = self._execute(("EVAL", _INCREMENT, 1, self._key(key, version), delta))
        if result is None:
            raise ValueError(f"Key '{key}' not found.")
        return int(result[1])

    async def aincr(self, key: Any, delta: int = 1, version: int | None = None) -> int:
        return await sync_to_async(self.incr)(key, delta, version)

    def delete(self, key: Any, version: int | None = None) -> bool:
        was_there = self.has_key(key, version)
        self.delete_many([key], version)
        return was_there

    def delete_many(self, keys: Iterable[Any], version: int | None = None) -> None:
        self._cache.invalidate(*(self._key(key, version) for key in keys))

    def clear(self) -> None:
        self._cache.invalidate_all()


@contextmanager
def atomic(
    keys: Iterable[Any],
    *,
    cache: str = "default",
    using: str | None = None,
    version: int | None = None,
) -> Iterator[None]:
    """`transaction.atomic`, with the keys held until the outermost transaction has ended."""
    backend = caches[cache]
    if not isinstance(backend, RingkeepCache):
        raise TypeError(f"the cache {cache!r} is not a ringkeep.django.RingkeepCache")
    if not (transaction.get_autocommit(using) or transaction.get_connection(using).in_atomic_block):
        raise ImproperlyConfigured("without AUTOCOMMIT, Django does not tell when it commits")
    failures: list[NotInvalidated] = []
    own, cluster = backend._cache, backend._cache._cluster
    update = Update(
        own._namespace, [backend._key(key, version) for key in listed("keys", keys)], own._options
    )

    def committed() -> None:
        rolled_back.detach()
        try:
            run(update.end(cluster.blocking))
        except NotInvalidated as error:
            # Raising it here would skip the transaction's other callbacks.
            log.warning("%s", error)
            failures.append(error)

    run(update.begin(cluster.blocking))
    # Django has no hook for a rollback, but it then drops the callback.
    rolled_back = weakref.finalize(committed, update.abandon, cluster)
    rolled_back.atexit = False
    with transaction.atomic(using):
        transaction.on_commit(committed, using)
        del committed
        yield
    if failures:
        raise failures[0]
