"""Cache-aside with a generated client: eight readers share one load, and an update voids another.

Usage: cache_aside.py
"""

import time
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from generated import TIMEOUT_S, connect, load

messages, stubs = load("cache")
# Longer than any load or write here. Work that may outlast it calls Extend meanwhile.
CLAIM_TTL_MS = 60_000


def get_or_load(cache: Any, key: bytes, loader: Callable[[], bytes]) -> bytes:
    where = {"namespace": "cache", "key": key}
    loading = 0
    while True:
        lookup = messages.LookupRequest(**where, wait_while_loading=loading)
        found = cache.Lookup(lookup, timeout=TIMEOUT_S)
        if found.HasField("entry"):
            return bytes(found.entry.value)
        if not (found.held or found.loading):
            take = messages.TakeTicketRequest(**where, ttl_ms=CLAIM_TTL_MS)
            found = cache.TakeTicket(take, timeout=TIMEOUT_S)
            if found.ticket:
                break
        if found.held:
            return loader()
        loading = found.loading

    entry = None
    try:
        value = loader()
        entry = messages.NewEntry(value=value, ttl_ms=300_000)
        return value
    finally:
        # With no entry, this passes the ticket on.
        fill = messages.FillRequest(**where, ticket=found.ticket, entry=entry)
        cache.Fill(fill, timeout=TIMEOUT_S)


def update(cache: Any, key: bytes, write: Callable[[], None]) -> None:
    where = {"namespace": "cache", "key": key}
    held = cache.Hold(messages.HoldRequest(**where, ttl_ms=CLAIM_TTL_MS), timeout=TIMEOUT_S)
    try:
        write()
    finally:
        cache.ReleaseHold(messages.ReleaseHoldRequest(**where, hold=held.hold), timeout=TIMEOUT_S)


def main() -> None:
    key, row, loads = f"price:{uuid.uuid4()}".encode(), {"price": b"250"}, []

    def select() -> bytes:
        loads.append(row["price"])
        time.sleep(0.2)
        return loads[-1]

    with connect() as channel, ThreadPoolExecutor(8) as pool:
        cache = stubs.CacheStub(channel)
        prices = set(pool.map(lambda _: get_or_load(cache, key, select), range(8)))
        print(f"8 readers got {prices} with {len(loads)} load")

        def overtaken() -> bytes:
            old = row["price"]
            update(cache, key, lambda: row.update(price=b"350"))
            return old

        update(cache, key, lambda: row.update(price=b"300"))
        slow = get_or_load(cache, key, overtaken)
        print(f"a slow reader got {slow!r}, and the next {get_or_load(cache, key, select)!r}")


if __name__ == "__main__":
    main()
