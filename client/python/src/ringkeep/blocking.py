"""The client for threads. It is safe to share among them, and across `fork`."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from types import TracebackType
from typing import Any, Self, TypeVar, Unpack

from ._base import BaseCache, BaseClient, BaseFilter, BaseGuard, Entries, called
from ._cluster import Cluster
from ._locks import Leader, LockOptions, Terms, acquire, leader_in, next_leader
from ._options import ReadOptions
from ._runtime import run
from ._settings import Command, Key, Settings, to_bytes
from ._writes import Update
from .errors import LockLost

T = TypeVar("T")
Id = TypeVar("Id")


def connect(
    endpoints: str | Iterable[str] = "127.0.0.1:7500", **settings: Unpack[Settings]
) -> "Client":
    """Takes the Redis ports of any nodes, and fails unless one answers."""
    client = Client(endpoints, **settings)
    client.execute("PING")
    return client


class Client(BaseClient):
    def cache(
        self,
        namespace: str | None = None,
        *,
        bloom_filter: "BloomFilter | None" = None,
        repeat_after: float = 0,
        **options: Unpack[ReadOptions],
    ) -> "Cache":
        """In the namespace `cache`; or `shop.cache`, if the client's is `shop`."""
        return Cache(self._cluster, namespace, bloom_filter, repeat_after, options)

    def lock(self, name: Key, *, shared: bool = False, **options: Unpack[LockOptions]) -> "Lock":
        """Shared holders exclude only the others."""
        return Lock(self._cluster, Terms.of_lock(name, shared, options))

    def semaphore(
        self, name: Key, size: int, *, permits: int = 1, **options: Unpack[LockOptions]
    ) -> "Lock":
        return Lock(self._cluster, Terms.of_semaphore(name, size, permits, options))

    def election(self, name: Key) -> "Election":
        return Election(self._cluster, to_bytes(name))

    def bloom_filter(self, name: Key) -> "BloomFilter":
        return BloomFilter(self._cluster, name)

    def execute(self, *command: str | bytes | float) -> Any:
        """Runs a Redis command on keys, at most once."""
        return run(self._cluster.blocking.run_command(command))

    def close(self) -> None:
        """Locks that are still held count as lost, and run out."""
        self._cluster.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Cache(BaseCache):
    def get_or_load(self, key: Key, loader: Callable[[], T], **options: Unpack[ReadOptions]) -> T:
        """On a miss, one caller in the cluster runs its loader. `None` means "not found"."""
        value: T = run(
            self._get_or_load(self._cluster.blocking, key, lambda: called(loader), options)
        )
        return value

    def get_or_load_many(
        self,
        ids: Iterable[Id],
        key_of: Callable[[Id], Key],
        loader: Callable[[list[Id]], Mapping[Id, T | None]],
        **options: Unpack[ReadOptions],
    ) -> dict[Id, T]:
        """The loader gets the ids that are missing, and returns the rows that it finds. So does this."""
        session = self._cluster.blocking
        return run(
            self._get_or_load_many(session, ids, key_of, lambda some: called(loader, some), options)
        )

    @contextmanager
    def update(self, keys: Iterable[Key]) -> Iterator[None]:
        """Commit the change of the keys' rows inside. It is not entered if the cluster is away."""
        update = Update(self._namespace, keys, self._options)
        run(update.begin(self._cluster.blocking))
        try:
            yield
        except Exception:
            run(update.fail(self._cluster.blocking))
            raise
        except BaseException:
            update.let_run_out()
            raise
        run(update.end(self._cluster.blocking))

    def set(self, key: Key, value: Any, **options: Unpack[ReadOptions]) -> None:
        """For a value with no row behind it. One from a database may be stale by now."""
        run(self._set(self._cluster.blocking, key, value, options))

    def invalidate(self, *keys: Key) -> None:
        """Call it after the commit. After an error, calling again is harmless."""
        run(self._namespace.invalidate_keys(self._cluster.blocking, keys))

    def invalidate_tag(self, tag: Key) -> None:
        run(self._namespace.invalidate(self._cluster.blocking, "TAG", tag))

    def invalidate_prefix(self, prefix: Key) -> None:
        run(self._namespace.invalidate(self._cluster.blocking, "PREFIX", prefix))

    def invalidate_all(self) -> None:
        run(self._namespace.invalidate(self._cluster.blocking, "ALL"))


class BloomFilter(BaseFilter):
    """Until it is first built, it says that every item may be present."""

    def rebuild(
        self,
        list_items: Callable[[], Iterable[Key]],
        capacity: int,
        error_rate: float = 0.01,
        longest_write: float = 10,
    ) -> None:
        """It calls `list_items` once `longest_write` seconds have passed since the last add."""
        session = self._cluster.blocking
        build = run(self._filter.start(session, capacity, error_rate, longest_write))
        run(self._filter.finish(session, build, list_items()))

    def add(self, *items: Key) -> None:
        """Call it before their rows are committed."""
        run(self._filter.add(self._cluster.blocking, items))

    def may_contain(self, item: Key) -> bool:
        return run(self._filter.may_contain(self._cluster.blocking, item))


class Guard(BaseGuard):
    def fenced(self, *commands: Command) -> list[Any]:
        """Runs Redis commands as one transaction, or raises `LockLost` and runs none."""
        return run(self._lease.fenced(self._lease.cluster.blocking, commands))

    def set(self, key: Key, value: str | bytes | float) -> None:
        """A fenced `SET`."""
        self.fenced(("SET", key, value))

    def release(self) -> None:
        """Raises `LockLost` if the lock was not held to the end."""
        run(self._lease.release(self._lease.cluster.blocking))


class Lock:
    """Use it in a `with`, or call `acquire`. It is not reentrant."""

    def __init__(self, cluster: Cluster, terms: Terms) -> None:
        self._cluster, self._terms, self._entries = cluster, terms, Entries[Guard]()

    def acquire(self) -> Guard:
        return Guard(run(acquire(self._cluster.blocking, self._terms)))

    def __enter__(self) -> Guard:
        guard = self.acquire()
        self._entries.add(threading.get_ident(), guard)
        return guard

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        with suppress(*[LockLost] if error else []):
            self._entries.take(threading.get_ident()).release()


class Election:
    def __init__(self, cluster: Cluster, name: bytes) -> None:
        self._cluster, self._name = cluster, name

    def campaign(self, value: Key, **options: Unpack[LockOptions]) -> Lock:
        """Its holder leads, and publishes `value`."""
        return Lock(self._cluster, Terms.of_campaign(self._name, value, options))

    def leader(self) -> Leader | None:
        return leader_in(
            run(self._cluster.blocking.call(self._cluster.namespace, ("RK.LOCKINFO", self._name)))
        )

    def observe(self) -> Iterator[Leader | None]:
        """The leader now, and after each change. A brief one may be skipped."""
        leader = self.leader()
        while True:
            yield leader
            leader = run(next_leader(self._cluster.blocking, self._name, leader))
