"""What only Python has: decorators, `fork`, cancelled tasks, and blocked event loops."""

import asyncio
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import until

import ringkeep


@pytest.fixture
def ark(cluster, namespace):
    return ringkeep.asyncio.Client(cluster.endpoints, namespace=namespace)


def test_cached_wraps_plain_and_async_functions(rk):
    cache, calls = rk.cache(), []

    @cache.cached("product:{id}:{unit}", tags=["shop:{id}"])
    def plain(id, unit="kg"):
        calls.append(id)
        return id

    @cache.cached("product:{id}:kg")
    async def awaited(id):
        calls.append(id)
        return id

    assert [plain(7), plain(id=7), asyncio.run(awaited(7)), asyncio.run(awaited(8)), calls] == [
        7,
        7,
        7,
        8,
        [7, 8],
    ]
    cache.invalidate_tag("shop:7")
    # The last two would share a key.
    assert [plain(7), plain("a:b", "c"), plain("a", "b:c"), calls[2:]] == [
        7,
        "a:b",
        "a",
        [7, "a:b", "a"],
    ]
    with pytest.raises(ValueError, match="names no argument"):
        cache.cached("product:{ids}")(plain)


def test_locked_wraps_plain_and_async_functions(rk):
    @rk.locked("stock:{id}", wait=0)
    def plain(id, *, token):
        with pytest.raises(ringkeep.NotAcquired):
            asyncio.run(awaited(id))
        return token

    @rk.locked("stock:{id}", wait=0)
    async def awaited(id):
        return id

    assert plain(7) < plain(7) and asyncio.run(awaited(7)) == 7


@pytest.mark.parametrize("value", [(1, 2), {1: "a"}, float("inf"), {1, 2}, "\ud800"], ids=ascii)
def test_a_value_that_json_would_change_is_not_cached(rk, value):
    assert [rk.cache().get_or_load("k", lambda: value), rk.cache().get_or_load("k", lambda: 1)] == [
        value,
        1,
    ]


def test_a_forked_child_has_its_own_connections_and_none_of_the_locks(rk):
    cache = rk.cache()
    cache.get_or_load("parent", lambda: "parent")
    with rk.lock("k", ttl=2) as guard:
        if (child := os.fork()) == 0:
            is_right = False
            try:
                guard.release()
                with rk.lock("own", ttl=2) as own:
                    is_right = all(
                        cache.get_or_load("child", lambda: "child") == "child" for _ in range(500)
                    )
                    time.sleep(2.5)
                    is_right &= own.is_held and not guard.is_held
            finally:
                os._exit(not is_right)
        assert all(cache.get_or_load("parent", int) == "parent" for _ in range(500))
        assert os.waitpid(child, 0)[1] == 0
        guard.set("k", "still held")


def test_a_cancelled_task_leaves_nothing_behind(ark, rk, waiters):
    async def use(turns):
        async def work():
            async with ark.lock("k", ttl=3_600):
                await ark.cache().get_or_load("k", lambda: asyncio.sleep(0.001, "loaded"))

        task = asyncio.create_task(work())
        await asyncio.sleep(turns / 5_000)
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)

    async def main():
        for turns in range(60):
            await asyncio.gather(use(turns), use(2 * turns))
        assert await ark.cache().get_or_load("k", lambda: "loaded") == "loaded"

    asyncio.run(main())
    until(lambda: rk.execute("RK.LOCKINFO", "k") is None)


def test_a_blocked_loop_keeps_its_lock_and_a_loss_cancels_the_body(ark, cluster, namespace):
    async def main():
        async with ark.lock("k", ttl=2) as guard:
            time.sleep(2.5)  # noqa: ASYNC251
            await guard.set("k", "held")
            cluster.command("locks", "break", "k", "--namespace", namespace)
            await asyncio.sleep(60)
            raise AssertionError("it was not cancelled")

    with pytest.raises(ringkeep.LockLost):
        asyncio.run(main())


def test_a_slow_async_loader_times_out(ark):
    with pytest.raises(ringkeep.TimedOut):
        asyncio.run(ark.cache().get_or_load("k", lambda: asyncio.sleep(60), timeout=0.1))


def test_a_generator_may_leave_its_lock_from_another_thread(rk):
    def steps():
        with rk.lock("k", ttl=3_600) as guard:
            yield guard

    generator = steps()
    with ThreadPoolExecutor() as pool:
        guard = pool.submit(next, generator).result()
    with pytest.raises(ringkeep.CommandFailed, match="command 1"):
        guard.fenced(("INCR", "n"), ("LPUSH", "n", "x"))
    assert list(generator) == [] and rk.execute("RK.LOCKINFO", "k") is None


def test_a_coroutine_behind_a_plain_function_is_refused(rk):
    with pytest.raises(TypeError, match="coroutine"):
        rk.locked("k")(lambda: asyncio.sleep(0))()


def test_a_waiter_that_gives_up_and_exits_leaves_the_queue(cluster, namespace, rk, waiters):
    program = f"import ringkeep; ringkeep.connect({cluster.endpoints}, namespace={namespace!r}).lock('k', ttl=3600, wait=0.1).acquire()"
    with rk.lock("k"):
        ended = subprocess.run([sys.executable, "-c", program], capture_output=True, check=False)
        assert b"NotAcquired" in ended.stderr and waiters("k") == 0


def test_the_keys_of_a_cancelled_update_stay_held(ark):
    async def main():
        cache = ark.cache()
        with pytest.raises(asyncio.CancelledError):
            async with cache.update(["k"]):
                raise asyncio.CancelledError
        assert [
            await cache.get_or_load("k", lambda: 1),
            await cache.get_or_load("k", lambda: 2),
        ] == [1, 2]

    asyncio.run(main())


def test_renewals_go_on_after_a_thread_could_not_start(rk, monkeypatch):
    def refuse(_):
        monkeypatch.undo()
        raise RuntimeError("can't start new thread")

    with rk.lock("k", ttl=2) as guard:
        monkeypatch.setattr(threading.Thread, "start", refuse)
        time.sleep(2.5)
        guard.set("k", "held")
