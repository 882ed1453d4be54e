"""Taking a lock, and keeping it.

The lease comes first, and the claim names it. So a claim whose reply is lost can be repeated through
any node, keeps its place in the queue, and ends with the lease. The lease counts as valid from when
its renewal was sent, and once that time has passed it is lost for good.
"""

import math
import os
import socket
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypedDict

from ._cluster import ATTEMPT, Cluster, Session, is_passing
from ._keeper import RENEWALS_PER_TTL, RETRY_PAUSE, log
from ._runtime import run
from ._settings import Command, Key, check_command, check_seconds, millis, to_bytes
from .errors import CommandFailed, LockLost, NotAcquired, OutcomeUnknown, Unavailable

LONGEST_POLL = 0.5


class LockOptions(TypedDict, total=False):
    ttl: float
    """For how many seconds others wait for a holder that dies: 10 unless set."""
    wait: float | None
    """After so many seconds, `NotAcquired` is raised. With 0 it does not queue. No end unless set."""


class Terms(NamedTuple):
    name: bytes
    words: Command
    ttl: float
    wait: float

    @classmethod
    def of(cls, name: Key, words: Command, ttl: float = 10, wait: float | None = None) -> "Terms":
        check_seconds("ttl", ttl)
        check_seconds("wait", wait or 0)
        return cls(to_bytes(name), words, ttl, math.inf if wait is None else wait)

    @classmethod
    def of_lock(cls, name: Key, shared: bool, options: LockOptions) -> "Terms":
        return cls.of(name, ("SHARED",) if shared else (), **options)

    @classmethod
    def of_semaphore(cls, name: Key, size: int, permits: int, options: LockOptions) -> "Terms":
        return cls.of(name, ("SIZE", int(size), "PERMITS", int(permits)), **options)

    @classmethod
    def of_campaign(cls, name: Key, value: Key, options: LockOptions) -> "Terms":
        return cls.of(name, ("VALUE", to_bytes(value)), **options)


class Lease:
    """It is renewed until it ends."""

    def __init__(self, cluster: Cluster, terms: Terms, lease_id: bytes, valid_until: float) -> None:
        self.cluster, self.terms, self.id, self.token = cluster, terms, lease_id, 0
        self.lost = threading.Event()
        self._valid_until, self._pid = valid_until, os.getpid()
        self._state = threading.Lock()
        self._has_ended = False
        self._on_lost: list[Callable[[], object]] = []
        left = valid_until - time.monotonic()
        self._jobs = [
            cluster.keeper.start(max(0, left - terms.ttl * 0.65), self._renew),
            cluster.keeper.start(left, self._watch),
        ]
        cluster.on_close.add(self.lose)
        # Until it is given to a caller, no one is at work under it.
        cluster.on_exit.add(self.give_up)

    def is_held(self) -> bool:
        # A forked child holds nothing, and its copy of `_state` may be locked for ever.
        if self._pid != os.getpid():
            return False
        with self._state:
            return not self._has_ended and time.monotonic() < self._valid_until

    def on_lost(self, callback: Callable[[], object]) -> None:
        with self._state:
            if not self.lost.is_set():
                return self._on_lost.append(callback)
        callback()
        return None

    def _renew(self) -> float | None:
        sent_at, interval = time.monotonic(), self.terms.ttl / RENEWALS_PER_TTL
        renew = [("RK.RENEW", self.id)]
        [reply] = run(
            self.cluster.blocking.batch(self.cluster.namespace, renew, min(interval, ATTEMPT))
        )
        if is_passing(reply):
            return RETRY_PAUSE
        with self._state:
            if isinstance(reply, int) and time.monotonic() < self._valid_until:
                self._valid_until = sent_at + reply / 1000
                return max(0, sent_at + interval - time.monotonic())
        self.lose()
        return None

    def _watch(self) -> float | None:
        if self.is_held():
            return self._valid_until - time.monotonic()
        self.lose()
        return None

    def _end(self, is_lost: bool) -> bool:
        """Returns whether this call has ended it."""
        with self._state:
            was_over, self._has_ended = self._has_ended, True
            if is_lost and not was_over:
                self.lost.set()
        for job in self._jobs:
            job.cancel()
        self.cluster.on_close.discard(self.lose)
        return not was_over

    def lose(self) -> None:
        """The lock is left to run out, since its holder may not have stopped yet."""
        if self._end(is_lost=True):
            for callback in self._on_lost:
                try:
                    callback()
                except Exception:  # noqa: BLE001
                    log.exception("a callback for a lost lock failed")

    def give_up(self) -> None:
        """Ends it at once, on this thread."""
        self._end(is_lost=False)
        run(self._revoke(self.cluster.blocking, ATTEMPT))

    def abandon(self) -> None:
        """For a caller that is done with the lock, and cannot wait."""
        self._end(is_lost=False)
        self.cluster.on_exit.add(self.give_up)
        self.cluster.keeper.start(0, lambda: run(self._revoke(self.cluster.blocking)))

    async def release(self, session: Session) -> None:
        """Raises `LockLost` if it was not held to the end."""
        if self._pid != os.getpid():
            return
        if not self.is_held():
            self.lose()
        self._end(is_lost=False)
        try:
            await self._revoke(session)
        except BaseException:
            self.abandon()
            raise
        if self.lost.is_set():
            raise LockLost(f"the lock {self.terms.name!r} was lost while it was in use")

    async def _revoke(self, session: Session, timeout: float | None = None) -> None:
        [reply] = await session.call_all(self.cluster.namespace, [("RK.REVOKE", self.id)], timeout)
        self.cluster.on_exit.discard(self.give_up)
        if is_passing(reply):
            log.warning("the lock %r is left to run out: %s", self.terms.name, reply)

    async def fenced(self, session: Session, commands: Sequence[Command]) -> list[Any]:
        fence = ("RK.FENCE", self.terms.name, self.token)
        replies = await session.execute(
            self.cluster.namespace, [("MULTI",), fence, *map(check_command, commands), ("EXEC",)]
        )
        for at, reply in enumerate(replies[1:]):
            if isinstance(reply, Exception):
                raise CommandFailed(f"command {at} failed, and the others ran: {reply}")
        return list(replies[1:])


async def _claim(session: Session, lease: Lease, deadline: float) -> int | None:
    """`None` if the wait has run out."""
    namespace, terms = session.cluster.namespace, lease.terms
    queue = ("QUEUE",) if terms.wait else ()
    token: int | None = await session.call(
        namespace, ("RK.CLAIM", terms.name, lease.id, *queue, *terms.words)
    )
    while lease.is_held():
        left = deadline - time.monotonic()
        if token or left <= 0:
            return token
        token = await session.poll(
            namespace, ("RK.GRANTED", lease.id, millis(min(left, LONGEST_POLL)))
        )
    raise LockLost


async def acquire(session: Session, terms: Terms) -> Lease:
    deadline, label = time.monotonic() + terms.wait, f"{socket.gethostname()}:{os.getpid()}"
    grant = ("RK.LEASE", terms.name, millis(terms.ttl), "LABEL", label)
    while True:
        lease, token, sent_at = None, None, time.monotonic()
        try:
            lease_id, valid_ms = await session.call(session.cluster.namespace, grant)
            lease = Lease(session.cluster, terms, lease_id, sent_at + valid_ms / 1000)
            token = await _claim(session, lease, deadline)
        except LockLost:
            # An outage has outlasted the lease, so it queues again.
            if time.monotonic() < deadline:
                continue
        except OutcomeUnknown as error:
            raise Unavailable(f"the lock could not be taken: {error}") from error
        finally:
            if lease and not token:
                lease.abandon()
        if not (lease and token):
            raise NotAcquired(f"the lock {terms.name!r} was not free within {terms.wait} s")
        lease.token = token
        session.cluster.on_exit.discard(lease.give_up)
        return lease


class Leader(NamedTuple):
    value: bytes
    token: int


def leader_in(info: Any) -> Leader | None:
    """Of a reply to `RK.LOCKINFO`."""
    holders = [dict(zip(one[::2], one[1::2], strict=True)) for one in (info[1] if info else [])[:1]]
    return next(
        (Leader(one[b"value"], one[b"token"]) for one in holders if not one[b"broken"]), None
    )


async def next_leader(session: Session, name: bytes, last: Leader | None) -> Leader | None:
    """Waits until it is another than `last`."""
    namespace, ask = session.cluster.namespace, ("RK.LOCKINFO", name)
    while True:
        await session.poll(namespace, (*ask, "WHILE", last.token if last else 0))
        with suppress(Unavailable, OutcomeUnknown):
            if (leader := leader_in(await session.call(namespace, ask))) != last:
                return leader
