"""Threads and asyncio behind one interface, so that the library's logic is written once.

That logic is coroutines. On the blocking runtime they never suspend, and `run` drives one to its
end on the caller's thread, with no event loop.
"""

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Hashable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, Protocol, TypeVar

import redis
import redis.asyncio

from ._settings import Command
from .errors import TimedOut

T = TypeVar("T")
Gate = Callable[[float], AbstractAsyncContextManager[None]]
"""A semaphore, entered with a deadline."""


class Link(Protocol):
    """One connection, used by one caller at a time. It raises redis-py's errors."""

    async def open(self, options: dict[str, Any]) -> None: ...

    async def is_stale(self) -> bool: ...

    async def exchange(self, commands: Sequence[Command], timeout: float) -> list[Any]:
        """A reply may be a `ResponseError`."""

    async def close(self) -> None: ...


class Runtime(Protocol):
    def link(self) -> Link: ...

    def gate(self, size: int) -> Gate: ...

    async def sleep(self, seconds: float) -> None: ...

    async def within(self, deadline: float, work: Awaitable[T]) -> T:
        """Ends `work` at the deadline, where that is possible."""

    async def shared(self, name: Hashable, start: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Callers with one name may share one run, which goes on if they are cancelled."""


def run(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as stop:
        result: T = stop.value
        return result
    raise AssertionError("nothing suspends on the blocking runtime")


def timed_out() -> TimedOut:
    return TimedOut("a load took too long; make the loader faster, or raise the cache's timeout")


class BlockingLink:
    _connection: Any = None

    async def open(self, options: dict[str, Any]) -> None:
        kind: Any = redis.SSLConnection if "ssl_ca_data" in options else redis.Connection
        self._connection = kind(**options)
        self._connection.connect()

    async def is_stale(self) -> bool:
        return bool(self._connection.can_read())

    async def exchange(self, commands: Sequence[Command], timeout: float) -> list[Any]:
        connection, replies = self._connection, []
        connection.send_packed_command(connection.pack_commands(commands), check_health=False)
        if not connection.can_read(timeout):
            raise TimeoutError("it did not answer")
        for _ in commands:
            try:
                replies.append(connection.read_response())
            except redis.ResponseError as error:
                replies.append(error)
        return replies

    async def close(self) -> None:
        if self._connection:
            self._connection.disconnect()


class Blocking:
    def link(self) -> Link:
        return BlockingLink()

    def gate(self, size: int) -> Gate:
        semaphore = threading.Semaphore(size)

        @asynccontextmanager
        async def enter(deadline: float) -> AsyncIterator[None]:
            if not semaphore.acquire(timeout=max(0, deadline - time.monotonic())):
                raise timed_out()
            try:
                yield
            finally:
                semaphore.release()

        return enter

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)  # noqa: ASYNC251

    async def within(self, deadline: float, work: Awaitable[T]) -> T:
        return await work

    async def shared(self, name: Hashable, start: Callable[[], Coroutine[Any, Any, T]]) -> T:
        return await start()


class AsyncLink:
    _connection: Any = None

    async def open(self, options: dict[str, Any]) -> None:
        connections = redis.asyncio.connection
        kind: Any = (
            connections.SSLConnection if "ssl_ca_data" in options else connections.Connection
        )
        self._connection = kind(**{**options, "socket_timeout": None})
        async with asyncio.timeout(options["socket_timeout"]):
            await self._connection.connect()

    async def is_stale(self) -> bool:
        # redis-py 8 has renamed it.
        can_read = getattr(self._connection, "can_read", None)
        return bool(await (can_read or self._connection.can_read_destructive)())

    async def exchange(self, commands: Sequence[Command], timeout: float) -> list[Any]:
        connection, replies = self._connection, []
        async with asyncio.timeout(timeout):
            await connection.send_packed_command(connection.pack_commands(commands), False)
            for _ in commands:
                try:
                    replies.append(await connection.read_response())
                except redis.ResponseError as error:
                    replies.append(error)
        return replies

    async def close(self) -> None:
        if self._connection:
            await self._connection.disconnect(nowait=True)


class Async:
    """For one event loop."""

    def __init__(self) -> None:
        self._runs: dict[Hashable, asyncio.Task[Any]] = {}

    def link(self) -> Link:
        return AsyncLink()

    def gate(self, size: int) -> Gate:
        semaphore = asyncio.Semaphore(size)

        @asynccontextmanager
        async def enter(deadline: float) -> AsyncIterator[None]:
            await self.within(deadline, semaphore.acquire())
            try:
                yield
            finally:
                semaphore.release()

        return enter

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def within(self, deadline: float, work: Awaitable[T]) -> T:
        limit = asyncio.timeout(deadline - time.monotonic())
        try:
            async with limit:
                return await work
        except TimeoutError:
            if limit.expired():
                raise timed_out() from None
            raise

    async def shared(self, name: Hashable, start: Callable[[], Coroutine[Any, Any, T]]) -> T:
        def forget(ended: asyncio.Task[T]) -> None:
            del self._runs[name]
            # Its callers may all have gone, and it must not be logged as never retrieved.
            _ = ended.cancelled() or ended.exception()

        if name not in self._runs:
            self._runs[name] = asyncio.create_task(start())
            self._runs[name].add_done_callback(forget)
        result: T = await asyncio.shield(self._runs[name])
        return result
