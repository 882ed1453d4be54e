"""Reaching the cluster: choosing a node, keeping connections, and trying again.

A connection serves one caller at a time, so a wait holds up no one. `call_all` takes only commands
that are safe to repeat. `execute` never repeats one that may have arrived.
"""

import asyncio
import atexit
import os
import random
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, cast

import redis

from ._keeper import RETRY_PAUSE, Keeper
from ._runtime import Async, Blocking, Link, Runtime, run
from ._settings import (
    Command,
    Key,
    Settings,
    check_command,
    connection_options,
    millis,
    parse_endpoints,
    to_bytes,
)
from .errors import CommandFailed, Error, LockLost, OutcomeUnknown, Refused, Unavailable

ATTEMPT = 1.5
"""Outlasts a failover."""
SLACK = 0.5
"""A node that is this late with its answer is taken for frozen."""
LONGEST_STALL = 4
"""A node answers any command within this, even without a quorum."""
CONNECT_TIMEOUT = 1
MAX_IDLE_LINKS = 32
MAX_BATCH_COMMANDS = 1000
MAX_BATCH_BYTES = 4 << 20
MAX_FALLBACK_LOADS = 16


class LinkFailed(OutcomeUnknown):
    """The connection ended, or fell silent, after the commands were sent."""


class NoLink(Unavailable):
    """Nothing was sent."""


def error_of(reply: redis.RedisError) -> Error:
    text = str(reply)
    if isinstance(reply, redis.exceptions.ClusterDownError | redis.exceptions.TryAgainError):
        return Unavailable(text)
    code, _, rest = text.partition(" ")
    return {"UNKNOWN": OutcomeUnknown(rest), "LOCKLOST": LockLost(rest)}.get(code) or Refused(text)


def checked(reply: Any) -> Any:
    if isinstance(reply, redis.ResponseError):
        raise error_of(reply)
    if isinstance(reply, Error):
        raise reply
    return reply


def is_passing(reply: Any) -> bool:
    return isinstance(reply, Unavailable | OutcomeUnknown)


def batches(commands: Sequence[Command], timeout: float) -> Iterator[Command]:
    words: list[Any] = []
    count = size = 0
    for command in commands:
        if count == MAX_BATCH_COMMANDS or size > MAX_BATCH_BYTES:
            yield ("RK.BATCH", millis(timeout), *words)
            words, count, size = [], 0, 0
        words += (len(command), *command)
        count += 1
        size += sum(len(word) for word in command if isinstance(word, bytes | str))
    yield ("RK.BATCH", millis(timeout), *words)


class Cluster:
    """What all threads and event loops of one client share. A forked child starts afresh."""

    def __init__(self, endpoints: str | Iterable[str], settings: Settings) -> None:
        self.endpoints = parse_endpoints(endpoints)
        self.options = connection_options(settings)
        self.namespace = settings.get("namespace", "default")
        self.timeout = settings.get("timeout", 10)
        self.caches: dict[str, Any] = {}
        self.is_closed = False
        self.reset()
        _clusters.add(self)

    def reset(self) -> None:
        self.preferred = random.SystemRandom().randrange(len(self.endpoints))
        self.is_away = False
        self.keeper = Keeper()
        self.blocking = Session(self, Blocking())
        self.on_close: set[Callable[[], None]] = set()
        self.on_exit: set[Callable[[], None]] = set()
        self._by_loop: dict[asyncio.AbstractEventLoop, Session] = {}

    def in_loop(self) -> "Session":
        loop = asyncio.get_running_loop()
        if (session := self._by_loop.get(loop)) is None:
            for old in filter(lambda old: old.is_closed(), list(self._by_loop)):
                self._by_loop.pop(old, None)
            session = self._by_loop[loop] = LoopSession(self, Async())
        return session

    def note_away(self) -> None:
        """Until a node answers again, cache reads go straight to their loaders."""

        def probe() -> float | None:
            with suppress(Error):
                run(self.blocking.exchange(self.namespace, [("PING",)], SLACK))
                self.is_away = False
            return 4 * RETRY_PAUSE if self.is_away and not self.is_closed else None

        if not self.is_away:
            self.is_away = True
            self.keeper.start(RETRY_PAUSE, probe)

    def close(self) -> None:
        for end in [*self.on_exit, *self.on_close]:
            end()
        self.is_closed = True
        run(self.blocking.drop_links())


def _after_fork() -> None:
    for cluster in _clusters:
        # Closing them would take the parent's sockets out of the epoll that both share.
        _inherited.append(cluster._by_loop)
        cluster.reset()


@atexit.register
def _at_exit() -> None:
    for end in [end for cluster in _clusters for end in list(cluster.on_exit)]:
        end()


_inherited: list[object] = []
_clusters: weakref.WeakSet[Cluster] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class Session:
    """A client on one runtime: for all threads, or for one event loop."""

    def __init__(self, cluster: Cluster, runtime: Runtime) -> None:
        self.cluster, self.runtime = cluster, runtime
        self.fallback_room = runtime.gate(MAX_FALLBACK_LOADS)
        self.flights: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()
        self._idle: defaultdict[tuple[int, str], list[Link]] = defaultdict(list)

    async def drop_links(self, node: int | None = None) -> None:
        for place in [place for place in list(self._idle) if node in (None, place[0])]:
            links = self._idle.pop(place, [])
            with suppress(IndexError):
                while True:
                    await links.pop().close()

    def _turn_from(self, node: int) -> None:
        if self.cluster.preferred == node:
            self.cluster.preferred = (node + 1) % len(self.cluster.endpoints)

    async def _open(self, link: Link, node: int, namespace: str, timeout: float) -> None:
        host, port = self.cluster.endpoints[node]
        timeouts = {"socket_connect_timeout": CONNECT_TIMEOUT, "socket_timeout": max(timeout, 1)}
        await link.open(
            {"host": host, "port": port, "protocol": 2, **timeouts, **self.cluster.options}
        )
        checked(*await link.exchange([("RK.SELECT", namespace)], timeout))

    async def exchange(
        self, namespace: str, commands: Sequence[Command], timeout: float, *, once: bool = False
    ) -> list[Any]:
        """One attempt. With `once`, a connection that has ended is noticed before it is used."""
        if self.cluster.is_closed:
            raise Refused("the client is closed")
        node, is_sent = self.cluster.preferred, False
        try:
            link, is_open = self._idle[node, namespace].pop(), True
        except IndexError:
            link, is_open = self.runtime.link(), False
        try:
            if not is_open:
                await self._open(link, node, namespace, min(timeout, ATTEMPT + SLACK))
            elif once and await link.is_stale():
                raise ConnectionError("the connection has ended")
            is_sent = True
            replies = await link.exchange(commands, timeout)
        except BaseException as error:
            await link.close()
            if isinstance(error, redis.DataError):
                raise TypeError(error) from None
            if isinstance(error, redis.AuthenticationError | redis.ResponseError):
                raise Refused(str(error)) from None
            if not isinstance(error, redis.RedisError | OSError):
                raise
            self._turn_from(node)
            await self.drop_links(node)
            kind = LinkFailed if is_sent else NoLink
            raise kind(
                f"{self.cluster.endpoints[node]}: {str(error) or 'it did not answer'}"
            ) from error
        idle = self._idle[node, namespace]
        if len(idle) < MAX_IDLE_LINKS and not self.cluster.is_closed:
            idle.append(link)
        else:
            await link.close()
        return replies

    async def batch(self, namespace: str, commands: Sequence[Command], timeout: float) -> list[Any]:
        """One attempt at each command. A reply may be an `Error`."""
        node, replies = self.cluster.preferred, []
        try:
            for batch in batches(commands, timeout):
                replies += checked(*await self.exchange(namespace, [batch], timeout + SLACK))
        except Error as error:
            replies += [error] * (len(commands) - len(replies))
        for at, reply in enumerate(replies):
            if isinstance(reply, redis.ResponseError):
                replies[at] = error_of(reply)
                # This node may be the one that is cut off.
                if is_passing(replies[at]):
                    self._turn_from(node)
        return replies

    async def call_all(
        self, namespace: str, commands: Sequence[Command], timeout: float | None = None
    ) -> list[Any]:
        """Tries each until it has a lasting answer, or the time is up and each node has had a turn."""
        if not commands:
            return []
        timeout = timeout or self.cluster.timeout
        deadline, attempt = time.monotonic() + timeout, min(timeout, ATTEMPT)
        replies, untried = (
            await self.batch(namespace, commands, attempt),
            len(self.cluster.endpoints),
        )
        while again := [at for at, reply in enumerate(replies) if is_passing(reply)]:
            untried -= 1
            is_node_at_fault = untried > 0 and isinstance(replies[again[0]], LinkFailed | NoLink)
            if not is_node_at_fault:
                if time.monotonic() >= deadline:
                    break
                await self.runtime.sleep(RETRY_PAUSE)
            answers = await self.batch(namespace, [commands[at] for at in again], attempt)
            for at, answer in zip(again, answers, strict=True):
                # An earlier attempt may still take effect.
                is_open = isinstance(answer, Unavailable) and isinstance(
                    replies[at], OutcomeUnknown
                )
                kind = LinkFailed if isinstance(answer, NoLink) else OutcomeUnknown
                replies[at] = kind(*answer.args) if is_open else answer
        return replies

    async def call(self, namespace: str, command: Command) -> Any:
        return checked(*await self.call_all(namespace, [command]))

    async def poll(self, namespace: str, command: Command) -> Any:
        """For a read that the node holds for up to half a second. `None` if the node is in trouble."""
        node = self.cluster.preferred
        try:
            return checked(*await self.exchange(namespace, [command], ATTEMPT + SLACK))
        except (Unavailable, OutcomeUnknown):
            self._turn_from(node)
            await self.runtime.sleep(RETRY_PAUSE)
            return None

    async def execute(
        self, namespace: str, commands: Sequence[Command], *, only_reads: bool = False
    ) -> Any:
        """For one command or transaction. Returns the last reply. A write is repeated only if refused."""
        deadline, refusals = time.monotonic() + self.cluster.timeout, 0
        if only_reads and self.cluster.is_away:
            raise NoLink("no node answers")
        while True:
            node = self.cluster.preferred
            try:
                replies = await self.exchange(namespace, commands, LONGEST_STALL + SLACK, once=True)
                return [checked(reply) for reply in replies][-1]
            except (Unavailable, OutcomeUnknown) as error:
                if only_reads and isinstance(error, NoLink):
                    refusals += 1
                    if refusals == len(self.cluster.endpoints):
                        self.cluster.note_away()
                        raise
                if time.monotonic() >= deadline or not (
                    only_reads or isinstance(error, Unavailable)
                ):
                    raise
                self._turn_from(node)
                await self.runtime.sleep(RETRY_PAUSE)

    async def run_command(self, command: Command) -> Any:
        """For a user's own."""
        try:
            return await self.execute(self.cluster.namespace, [check_command(command)])
        except Refused as error:
            is_script = to_bytes(cast(Key, command[0])).upper().startswith((b"EVAL", b"FCALL"))
            if is_script and type(error) is Refused:
                raise CommandFailed(*error.args) from None
            raise


class LoopSession(Session):
    """Sends what all tasks ask in one turn of the event loop as one batch."""

    def __init__(self, cluster: Cluster, runtime: Runtime) -> None:
        super().__init__(cluster, runtime)
        self._gathering: dict[tuple[str, float], tuple[object, list[Command]]] = {}

    async def batch(self, namespace: str, commands: Sequence[Command], timeout: float) -> list[Any]:
        async def send() -> list[Any]:
            del self._gathering[namespace, timeout]
            return await Session.batch(self, namespace, gathered, timeout)

        name, gathered = self._gathering.setdefault((namespace, timeout), (object(), []))
        first = len(gathered)
        gathered += commands
        replies = await self.runtime.shared(name, send)
        return replies[first : first + len(commands)]
