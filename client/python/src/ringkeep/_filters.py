"""Bloom filters that the cluster keeps."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

from ._cluster import Session
from ._settings import Key, to_bytes

MAX_ITEMS = 1000


class Filter(NamedTuple):
    namespace: str
    name: bytes

    async def add(self, session: Session, items: Iterable[Key], build: bytes = b"0") -> None:
        if isinstance(items, str | bytes):
            raise TypeError(f"items is a list, such as [{items!r}]")
        words = map(to_bytes, items)
        while page := list(itertools.islice(words, MAX_ITEMS)):
            await session.call(self.namespace, ("RK.FILTER", "ADD", self.name, build, *page))

    async def may_contain(self, session: Session, item: Key) -> bool:
        test = ("RK.FILTER", "TEST", self.name, to_bytes(item))
        return bool(await session.call(self.namespace, test))

    async def start(
        self, session: Session, capacity: int, rate: float, longest_write: float
    ) -> bytes:
        """Returns once the rows of all earlier adds must have been committed."""
        start = ("RK.FILTER", "START", self.name, int(capacity), float(rate))
        build, quiet_ms = await session.call(self.namespace, start)
        await session.runtime.sleep(max(0, longest_write - quiet_ms / 1000))
        return bytes(build)

    async def finish(self, session: Session, build: bytes, items: Iterable[Key]) -> None:
        await self.add(session, items, build)
        await session.execute(self.namespace, [("RK.FILTER", "FINISH", self.name, build)])
