"""Changing rows, and invalidating what was loaded from them."""

import math
import os
import time
from collections.abc import Iterable
from typing import Any

from ._cluster import Cluster, Session, checked
from ._filters import Filter
from ._keeper import RENEWALS_PER_TTL, Job, log
from ._options import Options
from ._runtime import run
from ._settings import Command, Key, listed, millis, to_bytes
from .errors import Error, NotInvalidated, OutcomeUnknown, Unavailable

HOLD_TTL = 10


class Namespace:
    """What a client's caches in one namespace share, since each one's writes concern all readers."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.filters: set[Filter] = set()
        self.repeat_after = 0.0
        self.suspect_until = -math.inf
        self.updates: set[Update] = set()

    def is_held_here(self, key: bytes) -> bool:
        return any(key in update.keys for update in list(self.updates))

    def repeat(self, extra: float = 0) -> Command:
        return ("REPEAT", millis(self.repeat_after + extra))

    async def add_to_filters(self, session: Session, keys: Iterable[bytes]) -> None:
        for one in list(self.filters):
            await one.add(session, keys)

    async def invalidate(self, session: Session, *target: Key) -> None:
        await session.call(self.name, ("RK.INVALIDATE", *map(to_bytes, target), *self.repeat()))

    async def invalidate_keys(self, session: Session, keys: Iterable[Key]) -> None:
        words = [to_bytes(key) for key in listed("keys", keys)]
        deletes = [("RK.INVALIDATE", "KEY", key, *self.repeat()) for key in words]
        for reply in await session.call_all(self.name, deletes):
            checked(reply)
        await self.add_to_filters(session, words)


def keep_extending(
    cluster: Cluster, namespace: str, ids: dict[bytes, int], ttl: float, until: float = math.inf
) -> Job:
    """For tickets or holds, by key."""
    interval = ttl / RENEWALS_PER_TTL

    def extend() -> float | None:
        began = time.monotonic()
        if began >= until or cluster.is_closed:
            return None
        extends = [("RK.EXTEND", *pair, millis(ttl)) for pair in ids.items()]
        run(cluster.blocking.call_all(namespace, extends, interval))
        return max(0, began + interval - time.monotonic())

    return cluster.keeper.start(interval, extend)


class Update:
    """While a key is held it is not cached. If its writer dies, the hold's end invalidates it."""

    def __init__(self, namespace: Namespace, keys: Iterable[Key], options: Options) -> None:
        self.keys = {to_bytes(key) for key in listed("keys", keys)}
        self._namespace, self._options, self._pid = namespace, options, os.getpid()
        self._holds: dict[bytes, int] = {}
        self._extending: Job | None = None

    async def begin(self, session: Session) -> None:
        namespace, keys = self._namespace, list(self.keys)
        words = (HOLD_TTL * 1000, *self._options.tag_words, *namespace.repeat())
        replies = await session.call_all(namespace.name, [("RK.HOLD", key, *words) for key in keys])
        self._holds = {
            key: hold for key, hold in zip(keys, replies, strict=True) if isinstance(hold, int)
        }
        self._extending = keep_extending(session.cluster, namespace.name, self._holds, HOLD_TTL)
        namespace.updates.add(self)
        try:
            for reply in replies:
                checked(reply)
            await namespace.add_to_filters(session, keys)
        except BaseException as error:
            self.abandon(session.cluster)
            if isinstance(error, OutcomeUnknown):
                raise Unavailable(f"the keys could not be held: {error}") from error
            raise

    async def end(self, session: Session, *entry: Any) -> None:
        """After the write has committed. It caches `entry`, if one is given."""
        try:
            await self._release(session, 0, entry)
            # Again, in case one was rebuilt during a long write.
            await self._namespace.add_to_filters(session, self.keys)
        except Error as error:
            raise NotInvalidated(f"the write ran, but the cluster was not told: {error}") from error

    async def fail(self, session: Session) -> None:
        """The write may commit all the same, so the keys are invalidated once more later."""
        try:
            await self._release(session, HOLD_TTL, ())
        except Error as error:
            log.warning("the keys of a failed write stay held for their TTL: %s", error)

    def let_run_out(self) -> None:
        """For a write that was interrupted, and may still be on its way to its commit."""
        self._namespace.updates.discard(self)
        if self._extending:
            self._extending.cancel()

    def abandon(self, cluster: Cluster) -> None:
        cluster.keeper.start(0, lambda: run(self.fail(cluster.blocking)))

    async def _release(self, session: Session, repeat_later: float, entry: tuple[Any, ...]) -> None:
        holds, self._holds, namespace = self._holds, {}, self._namespace
        try:
            releases: list[Command] = []
            for key, hold in holds.items() if self._pid == os.getpid() else ():
                words = self._options.entry_words(key, *entry) if entry else ()
                fill = ("FILL", *words) if words else ()
                releases.append(("RK.RELEASE", key, hold, *namespace.repeat(repeat_later), *fill))
            for reply in await session.call_all(namespace.name, releases):
                checked(reply)
        finally:
            self.let_run_out()
