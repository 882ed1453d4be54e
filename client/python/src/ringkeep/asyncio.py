"""The client for asyncio. It has what `ringkeep` has, with await, and works in any event loop."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from types import TracebackType
from typing import Any, Self, TypeVar, Unpack, overload

from ._base import BaseCache, BaseClient, BaseFilter, BaseGuard, Entries, holding
from ._cluster import Cluster
from ._locks import Leader, Lease, LockOptions, Terms, acquire, leader_in, next_leader
from ._options import ReadOptions
from ._settings import Command, Key, Settings, to_bytes
from ._writes import Update

T = TypeVar("T")
Id = TypeVar("Id")


async def connect(
    endpoints: str | Iterable[str] = "127.0.0.1:7500", **settings: Unpack[Settings]
) -> "Client":
    """Takes the Redis ports of any nodes, and fails unless one answers."""
    client = Client(endpoints, **settings)
    await client.execute("PING")
    return client


async def _awaited(result: Awaitable[T] | T) -> T:
    return await result if inspect.isawaitable(result) else result


class Client(BaseClient):
    def cache(
        self,
        namespace: str | None = None,
        *,
        bloom_filter: "BloomFilter | None" = None,
        repeat_after: float = 0,
        **options: Unpack[ReadOptions],
    ) -> "Cache":
        return Cache(self._cluster, namespace, bloom_filter, repeat_after, options)

    def lock(self, name: Key, *, shared: bool = False, **options: Unpack[LockOptions]) -> "Lock":
        return Lock(self._cluster, Terms.of_lock(name, shared, options))

    def semaphore(
        self, name: Key, size: int, *, permits: int = 1, **options: Unpack[LockOptions]
    ) -> "Lock":
        return Lock(self._cluster, Terms.of_semaphore(name, size, permits, options))

    def election(self, name: Key) -> "Election":
        return Election(self._cluster, to_bytes(name))

    def bloom_filter(self, name: Key) -> "BloomFilter":
        return BloomFilter(self._cluster, name)

    async def execute(self, *command: str | bytes | float) -> Any:
        return await self._cluster.in_loop().run_command(command)

    async def close(self) -> None:
        await asyncio.to_thread(self._cluster.close)
        await self._cluster.in_loop().drop_links()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class Cache(BaseCache):
    @overload
    async def get_or_load(
        self, key: Key, loader: Callable[[], Awaitable[T]], **options: Unpack[ReadOptions]
    ) -> T: ...

    @overload
    async def get_or_load(
        self, key: Key, loader: Callable[[], T], **options: Unpack[ReadOptions]
    ) -> T: ...

    async def get_or_load(
        self, key: Key, loader: Callable[[], Any], **options: Unpack[ReadOptions]
    ) -> Any:
        return await self._get_or_load(
            self._cluster.in_loop(), key, lambda: _awaited(loader()), options
        )

    async def get_or_load_many(
        self,
        ids: Iterable[Id],
        key_of: Callable[[Id], Key],
        loader: Callable[[list[Id]], Awaitable[Mapping[Id, T | None]]],
        **options: Unpack[ReadOptions],
    ) -> dict[Id, T]:
        session = self._cluster.in_loop()
        return await self._get_or_load_many(
            session, ids, key_of, lambda some: _awaited(loader(some)), options
        )

    @asynccontextmanager
    async def update(self, keys: Iterable[Key]) -> AsyncIterator[None]:
        update, session = Update(self._namespace, keys, self._options), self._cluster.in_loop()
        await update.begin(session)
        try:
            yield
        except Exception:
            await update.fail(session)
            raise
        except BaseException:
            update.let_run_out()
            raise
        await update.end(session)

    async def set(self, key: Key, value: Any, **options: Unpack[ReadOptions]) -> None:
        await self._set(self._cluster.in_loop(), key, value, options)

    async def invalidate(self, *keys: Key) -> None:
        await self._namespace.invalidate_keys(self._cluster.in_loop(), keys)

    async def invalidate_tag(self, tag: Key) -> None:
        await self._namespace.invalidate(self._cluster.in_loop(), "TAG", tag)

    async def invalidate_prefix(self, prefix: Key) -> None:
        await self._namespace.invalidate(self._cluster.in_loop(), "PREFIX", prefix)

    async def invalidate_all(self) -> None:
        await self._namespace.invalidate(self._cluster.in_loop(), "ALL")


class BloomFilter(BaseFilter):
    async def rebuild(
        self,
        list_items: Callable[[], Awaitable[Iterable[Key]]],
        capacity: int,
        error_rate: float = 0.01,
        longest_write: float = 10,
    ) -> None:
        session = self._cluster.in_loop()
        build = await self._filter.start(session, capacity, error_rate, longest_write)
        await self._filter.finish(session, build, await _awaited(list_items()))

    async def add(self, *items: Key) -> None:
        await self._filter.add(self._cluster.in_loop(), items)

    async def may_contain(self, item: Key) -> bool:
        return await self._filter.may_contain(self._cluster.in_loop(), item)


class Guard(BaseGuard):
    async def fenced(self, *commands: Command) -> list[Any]:
        return await self._lease.fenced(self._lease.cluster.in_loop(), commands)

    async def set(self, key: Key, value: str | bytes | float) -> None:
        await self.fenced(("SET", key, value))

    async def release(self) -> None:
        await self._lease.release(self._lease.cluster.in_loop())


class Lock:
    """In an `async with`, its loss cancels the body, and raises `LockLost`."""

    def __init__(self, cluster: Cluster, terms: Terms) -> None:
        self._cluster, self._terms = cluster, terms
        self._entries = Entries[AbstractAsyncContextManager[Lease]]()

    async def acquire(self) -> Guard:
        return Guard(await acquire(self._cluster.in_loop(), self._terms))

    async def __aenter__(self) -> Guard:
        context = holding(self._cluster.in_loop(), self._terms)
        guard = Guard(await context.__aenter__())
        self._entries.add(asyncio.current_task(), context)
        return guard

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        await self._entries.take(asyncio.current_task()).__aexit__(kind, error, trace)


class Election:
    def __init__(self, cluster: Cluster, name: bytes) -> None:
        self._cluster, self._name = cluster, name

    def campaign(self, value: Key, **options: Unpack[LockOptions]) -> Lock:
        return Lock(self._cluster, Terms.of_campaign(self._name, value, options))

    async def leader(self) -> Leader | None:
        return leader_in(
            await self._cluster.in_loop().call(self._cluster.namespace, ("RK.LOCKINFO", self._name))
        )

    async def observe(self) -> AsyncIterator[Leader | None]:
        leader = await self.leader()
        while True:
            yield leader
            leader = await next_leader(self._cluster.in_loop(), self._name, leader)
