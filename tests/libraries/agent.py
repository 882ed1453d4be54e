"""Carries out a scenario's steps with the Python library, each on a thread or task of its own.

`agent.mjs` does the same with Node's. Steps and their results are lines of JSON.
"""

import asyncio
import contextlib
import inspect
import json
import random
import sys
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ringkeep

IS_ASYNC = sys.argv[1] == "asyncio"
gates, printing, state = defaultdict(bool), threading.Lock(), {}


def say(**message):
    with printing:
        print(json.dumps(message), flush=True)


def drive(coroutine):
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value


def callback(function):
    return function if IS_ASYNC else lambda *args: drive(function(*args))


async def done(result):
    return await result if inspect.isawaitable(result) else result


async def sleep(seconds):
    await done((asyncio if IS_ASYNC else time).sleep(seconds))


async def together(functions):
    if IS_ASYNC:
        return await asyncio.gather(*(function() for function in functions))
    with ThreadPoolExecutor(len(functions)) as pool:
        return list(pool.map(lambda function: drive(function()), functions))


@contextlib.asynccontextmanager
async def inside(context):
    async with contextlib.AsyncExitStack() as stack:
        yield await done(
            stack.enter_async_context(context) if IS_ASYNC else stack.enter_context(context)
        )


async def pass_gate(gate, **news):
    if gate:
        say(at=gate, **news)
        while not gates[gate]:
            await sleep(0.005)


def with_codec(options):
    return {**options, "codec": ringkeep.RAW} if options.get("codec") else options


class Steps:
    async def connect(endpoints, options):
        state["rk"] = await done(
            (ringkeep.asyncio if IS_ASYNC else ringkeep).connect(endpoints, **options)
        )
        state["cache"] = state["rk"].cache()

    async def cache(options, items=None):
        if items is not None:
            options["bloom_filter"] = state["rk"].bloom_filter("rows")
            await done(options["bloom_filter"].rebuild(lambda: items, 1000, 1e-6, longest_write=0))
        state["cache"] = state["rk"].cache(**options)

    async def open(gate):
        gates[gate] = True

    async def read(keys, value, options, gate=None, delay=0, fails=False):
        counts = {"loads": 0, "running": 0, "peak": 0}

        async def load():
            with printing:
                counts.update(loads=counts["loads"] + 1, running=counts["running"] + 1)
                counts["peak"] = max(counts["peak"], counts["running"])
            await pass_gate(gate)
            await sleep(delay)
            with printing:
                counts["running"] -= 1
            if fails:
                raise RuntimeError("the loader failed")
            return value.encode() if options.get("codec") else value

        async def one(key):
            found = await done(
                state["cache"].get_or_load(key, callback(load), **with_codec(options))
            )
            return found.decode() if options.get("codec") else found

        return {"values": await together([lambda key=key: one(key) for key in keys]), **counts}

    async def read_many(ids, rows):
        calls = []

        async def load(missing):
            calls.append(sorted(missing))
            return {one: rows[one] for one in missing if one in rows}

        return [await done(state["cache"].get_or_load_many(ids, str, callback(load))), calls]

    async def update(keys, gate=None, fails=False):
        async with inside(state["cache"].update(keys)):
            await pass_gate(gate)
            if fails:
                raise RuntimeError("the write failed")

    async def set(key, value, options):
        await done(state["cache"].set(key, value, **options))

    async def invalidate(kind, names):
        await done(getattr(state["cache"], f"invalidate_{kind}".removesuffix("_key"))(*names))

    async def execute(command):
        reply = await done(state["rk"].execute(*command))
        return reply.decode() if isinstance(reply, bytes) else reply

    async def lock(name, options, gate=None, writes=None):
        rk = state["rk"]
        if "value" in options:
            lock = rk.election(name).campaign(**options)
        else:
            lock = (rk.semaphore if "size" in options else rk.lock)(name, **options)
        guard = await done(lock.acquire())
        guard.on_lost(lambda: say(at=f"lost {gate}", time=time.monotonic()))
        await pass_gate(gate, token=guard.token, time=time.monotonic())
        if writes:
            await done(guard.set(*writes))
        await done(guard.release())
        return guard.token

    async def observe(name, count):
        leaders = state["rk"].election(name).observe()
        for number in range(count):
            leader = await done((anext if IS_ASYNC else next)(leaders))
            say(at=f"leader {number}", value=leader and leader.value.decode())

    async def race(folder, own, keys):
        """A file is each key's row, and another has its version once an update has returned."""
        counts = {"reads": 0, "loads": 0, "updates": 0, "stale": 0}

        def write(name, version):
            Path(folder, f"{name}.new").write_text(str(version))
            Path(folder, f"{name}.new").replace(Path(folder, name))

        async def writer():
            version = 0
            while not gates["race"]:
                version += 1
                with contextlib.suppress(ringkeep.Unavailable, ringkeep.NotInvalidated):
                    async with inside(state["cache"].update([own])):
                        write(own, version)
                    write(f"{own}.returned", version)
                    counts["updates"] += 1
                await sleep(random.random() * 0.05)

        async def reader():
            while not gates["race"]:
                key = random.choice(keys)

                async def load(key=key):
                    row = int(Path(folder, key).read_text())
                    counts["loads"] += 1
                    await sleep(random.random() * 0.03)
                    return row

                least = int(Path(folder, f"{key}.returned").read_text())
                if await done(state["cache"].get_or_load(key, callback(load))) < least:
                    counts["stale"] += 1
                counts["reads"] += 1
                await sleep(0.002)

        await together([writer, reader, reader, reader, reader])
        return counts

    async def count(tasks):
        spans, outcomes = [], []

        async def task():
            while not gates["count"]:
                outcome = None
                with contextlib.suppress(ringkeep.Error):
                    async with inside(state["rk"].lock("counter", ttl=3)) as guard:
                        began, number = (
                            time.monotonic(),
                            int(await done(state["rk"].execute("GET", "n")) or 0),
                        )
                        await sleep(0.002)
                        if (ended := time.monotonic()) and guard.is_held:
                            spans.append([began, ended, guard.token])
                        outcome = "unknown"
                        await done(guard.set("n", number + 1))
                        outcome = number + 1
                outcomes.append(outcome)

        await together([task] * tasks)
        return {"spans": spans, "outcomes": outcomes}


def public_name(error):
    return next(kind.__name__ for kind in type(error).__mro__ if "._" not in kind.__module__)


async def serve(line):
    request = json.loads(line)
    try:
        say(at=request["id"], result=await getattr(Steps, request["step"])(**request["given"]))
    except Exception as error:  # noqa: BLE001
        say(at=request["id"], error=public_name(error), message=str(error))


async def serve_all():
    async with asyncio.TaskGroup() as group:
        while line := await asyncio.to_thread(sys.stdin.readline):
            group.create_task(serve(line))


if IS_ASYNC:
    asyncio.run(serve_all())
else:
    for request_line in sys.stdin:
        threading.Thread(target=drive, args=[serve(request_line)], daemon=True).start()
