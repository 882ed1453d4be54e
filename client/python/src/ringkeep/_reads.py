"""Reading through the cache.

On a miss, one caller in the whole cluster gets the key's ticket and runs its loader. Any change of
the key voids the ticket, so an older value is never stored. A caller takes only what the cluster
holds after its call began, or a load that began after that, since an update may have returned in
between. It never waits for others while it has tickets, so two cannot wait for each other.
"""

import contextvars
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from ._cluster import ATTEMPT, LinkFailed, NoLink, Session, is_passing
from ._keeper import RENEWALS_PER_TTL, log
from ._options import TICKET_TTL, Options
from ._runtime import run, timed_out
from ._settings import Command
from ._writes import Namespace, keep_extending
from .errors import Error

Loader = Callable[[list[bytes]], Awaitable[Mapping[bytes, Any]]]

MAX_FRUITLESS_LOADS = 3
"""After so many of others' loads have left it nothing, a caller loads for itself."""
SUSPECT_FOR = 3
SUSPICION = 8
"""While one shard is unreachable, the others get this much less time to show that they are not."""

_is_falling_back = contextvars.ContextVar("is_falling_back", default=False)
"""A loader may read through the cache itself, and must not wait for the room that it has."""


class Flight:
    """The last load of a key that no ticket covered, for this process's other callers."""

    def __init__(self, session: Session) -> None:
        self.turn = session.runtime.gate(1)
        self.began = float("-inf")
        self.data: bytes | None = None


class Read:
    """One call. `found` leaves out the keys that have no row."""

    def __init__(
        self, session: Session, namespace: Namespace, options: Options, loader: Loader
    ) -> None:
        self.session, self.namespace, self.options, self.loader = (
            session,
            namespace,
            options,
            loader,
        )
        self.began = time.monotonic()
        self.deadline = self.began + options.timeout
        self.found: dict[bytes, Any] = {}
        self.unreadable: set[bytes] = set()

    async def run(self, keys: list[bytes]) -> dict[bytes, Any]:
        fruitless: dict[bytes, int] = {}
        while keys:
            tickets: dict[bytes, int] = {}
            again, busy, unstored, is_outage = [], [], [], False
            for key, reply in zip(keys, await self._look(keys), strict=True):
                if isinstance(reply, Error):
                    if not is_passing(reply):
                        self._give_up(tickets)
                        raise reply
                    reply, is_outage = (b"BYPASS", None), True
                verdict, detail = reply
                if verdict == b"HIT":
                    if not self._take(key, detail):
                        again.append(key)
                elif verdict == b"LOAD":
                    tickets[key] = detail
                elif verdict == b"REFRESH":
                    tickets[key] = detail[0]
                    self._take(key, detail[1])
                elif verdict == b"BUSY" and fruitless.get(key, 0) < MAX_FRUITLESS_LOADS:
                    busy.append(key)
                elif verdict != b"ABSENT":
                    unstored.append(key)
            if tickets or len(unstored) > 1:
                await self._load_and_fill(tickets, unstored, is_outage)
            elif unstored:
                await self._load_shared(unstored[0], is_outage)
            if busy and not again:
                # Another's load may replace what is unreadable.
                self.unreadable.clear()
                fruitless[busy[0]] = fruitless.get(busy[0], 0) + await self._wait(busy[0])
            keys = again + busy
        return self.found

    async def _look(self, keys: list[bytes]) -> list[Any]:
        cluster, words = self.session.cluster, self.options.get_words
        if cluster.is_away:
            return [NoLink("no node answers")] * len(keys)
        gets: list[Command] = [
            ("RK.GET", key, *words, "REPLACE")
            if key in self.unreadable
            else ("RK.GET", key, *words)
            for key in keys
        ]
        is_suspect = self.began < self.namespace.suspect_until
        patience = ATTEMPT / SUSPICION if is_suspect else ATTEMPT
        replies = await self.session.call_all(self.namespace.name, gets, patience)
        if failure := next(filter(is_passing, replies), None):
            if not is_suspect:
                log.warning(
                    "cache reads go to their loaders until the cluster answers: %s", failure
                )
            self.namespace.suspect_until = time.monotonic() + SUSPECT_FOR
            if isinstance(failure, NoLink | LinkFailed):
                cluster.note_away()
        return replies

    def _take(self, key: bytes, data: bytes) -> bool:
        try:
            self.found[key] = self.options.codec.decode(data)
        except Exception as error:  # noqa: BLE001
            log.warning(
                "the value of %r is unreadable (%s), so it is a miss", key, type(error).__name__
            )
            self.unreadable.add(key)
        return key in self.found

    async def _wait(self, key: bytes) -> bool:
        """Returns whether the load has ended, and not the connection."""
        session, name = self.session, self.namespace.name
        while time.monotonic() < self.deadline:
            ended = await session.runtime.shared(
                (name, key), lambda: session.poll(name, ("RK.AWAIT", key))
            )
            if ended != 0:
                return bool(ended)
        raise timed_out()

    async def _load(self, keys: list[bytes], is_outage: bool) -> Mapping[bytes, Any]:
        if not is_outage or _is_falling_back.get():
            return await self.session.runtime.within(self.deadline, self.loader(keys))
        async with self.session.fallback_room(self.deadline):
            token = _is_falling_back.set(True)
            try:
                return await self._load(keys, False)
            finally:
                _is_falling_back.reset(token)

    def _keep(self, keys: list[bytes], rows: Mapping[bytes, Any]) -> None:
        for key in keys:
            self.found[key] = rows.get(key)
            if self.options.is_absent(self.found[key]):
                del self.found[key]

    async def _load_shared(self, key: bytes, is_outage: bool) -> None:
        # The writer of a held key may read what it has not committed, which no one else must see.
        if _is_falling_back.get() or self.namespace.is_held_here(key):
            return self._keep([key], await self._load([key], is_outage))
        name = (self.namespace.name, key, id(self.options.codec))
        flight: Flight = self.session.flights.setdefault(name, Flight(self.session))
        async with flight.turn(self.deadline):
            if flight.began > self.began and (flight.data is None or self._take(key, flight.data)):
                return None
            began = time.monotonic()
            self._keep([key], await self._load([key], is_outage))
            data = self.options.encode(key, self.found[key]) if key in self.found else None
            if data is not None or key not in self.found:
                flight.began, flight.data = began, data
        return None

    async def _load_and_fill(
        self, tickets: dict[bytes, int], others: list[bytes], is_outage: bool
    ) -> None:
        keys, name = [*tickets, *others], self.namespace.name
        old = self.found.keys() & tickets | self.unreadable & tickets.keys()
        extending = keep_extending(self.session.cluster, name, tickets, TICKET_TTL, self.deadline)
        try:
            self._keep(keys, await self._load(keys, is_outage))
            fills: list[Command] = []
            for key, ticket in tickets.items():
                entry = self.options.entry_words(key, self.found.get(key))
                # Readers must not go on getting an older value than one that was loaded.
                drops = not entry and key in old
                fills.append(
                    ("RK.INVALIDATE", "KEY", key) if drops else ("RK.FILL", key, ticket, *entry)
                )
            for reply in await self.session.call_all(name, fills, ATTEMPT):
                if isinstance(reply, Error):
                    log.warning("a loaded value may not be cached: %s", reply)
        except BaseException as error:
            self._give_up(tickets)
            if not isinstance(error, Exception) or any(key not in self.found for key in keys):
                raise
            log.warning("a refresh failed, so the old value is served", exc_info=True)
        finally:
            extending.cancel()

    def _give_up(self, tickets: dict[bytes, int]) -> None:
        """In the background, since the caller may be cancelled. A waiter then loads at once."""
        cluster, name = self.session.cluster, self.namespace.name

        def give_up() -> None:
            fills = [("RK.FILL", *pair) for pair in tickets.items()]
            run(cluster.blocking.call_all(name, fills, TICKET_TTL / RENEWALS_PER_TTL))

        if tickets:
            cluster.keeper.start(0, give_up)
