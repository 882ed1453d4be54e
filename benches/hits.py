"""A hit of the Python library, to redis-py's GET and json.loads. The argument is a Redis port, as HOST:PORT."""

import asyncio
import json
import statistics
import sys
import time
from collections.abc import Awaitable, Callable
from typing import Any

import redis
import redis.asyncio

import ringkeep

ROUNDS, SECONDS = 25, 0.2
ROW = {"name": "Kettle", "price": 250, "text": "x" * 60}
KEYS = [f"hit:{number}" for number in range(100)]


async def rate(read: Callable[[str], Awaitable[Any]], callers: int) -> float:
    async def caller() -> int:
        reads = 0
        while time.monotonic() < end:
            assert await read(KEYS[reads % len(KEYS)]) == ROW
            reads += 1
        return reads

    end = time.monotonic() + SECONDS
    return sum(await asyncio.gather(*(caller() for _ in range(callers)))) / SECONDS


async def main(address: str) -> None:
    cache = ringkeep.connect(address).cache("default")
    async_cache = (await ringkeep.asyncio.connect(address)).cache("default")
    plain: Any = redis.Redis.from_url(f"redis://{address}")
    async_plain = redis.asyncio.Redis.from_url(f"redis://{address}")
    for key in KEYS:
        cache.set(key, ROW)

    async def hit(key: str) -> Any:
        return cache.get_or_load(key, dict)

    async def get(key: str) -> Any:
        return json.loads(plain.get(key))

    async def async_hit(key: str) -> Any:
        return await async_cache.get_or_load(key, dict)

    async def async_get(key: str) -> Any:
        return json.loads(await async_plain.get(key) or "")

    cases = [
        ("threads", 1, hit, get),
        ("asyncio", 1, async_hit, async_get),
        ("asyncio", 50, async_hit, async_get),
    ]
    for name, callers, *reads in cases:
        rounds = [[await rate(read, callers) for read in reads] for _ in range(ROUNDS)]
        ours, theirs = map(statistics.median, zip(*rounds, strict=True))
        print(
            f"{name}, {callers} at once: {ours:.0f} hits and {theirs:.0f} GETs a second, {ours / theirs:.2f}"
        )


asyncio.run(main(sys.argv[1]))
