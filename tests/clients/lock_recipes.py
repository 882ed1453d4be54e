"""The classic Redis locks, through redis-py, until standard input ends.

The arguments are the nodes' Redis ports, which are being killed meanwhile. A worker counts on its
lock until a TTL after it sent its last successful request, and no two such spans may overlap.
"""

import itertools
import random
import sys
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

TTL_S = 2
RENEW = """if redis.call('get', KEYS[1]) ~= ARGV[1] then return 0 end
return redis.call('expire', KEYS[1], ARGV[2])"""
RELEASE = """if redis.call('get', KEYS[1]) ~= ARGV[1] then return 0 end
return redis.call('del', KEYS[1])"""
ENTER = """local owner, key = ARGV[1], KEYS[1]
if redis.call('exists', key) > redis.call('hexists', key, owner) then return 0 end
redis.call('hincrby', key, owner, 1)
return redis.call('expire', key, ARGV[2])"""
LEAVE = """if redis.call('hexists', KEYS[1], ARGV[1]) == 0 then return 0 end
if redis.call('hincrby', KEYS[1], ARGV[1], -1) == 0 then redis.call('del', KEYS[1]) end
return 1"""

NODES = [
    redis.from_url(f"redis://{address}", retry=Retry(NoBackoff(), 0)) for address in sys.argv[1:]
]
stopping = threading.Event()


def ask(*command):
    """Tries any node. A failure counts as a no, whatever its effect was."""
    try:
        return random.choice(NODES).execute_command(*command)
    except redis.ResponseError as error:
        assert str(error).startswith(("UNKNOWN", "CLUSTERDOWN", "TRYAGAIN")), error
    except redis.ConnectionError:
        pass
    return None


def plain(owner):
    yield lambda: ask("SET", "plain", owner, "NX", "EX", TTL_S)
    yield lambda: ask("EVAL", RENEW, 1, "plain", owner, TTL_S)
    yield lambda: ask("EVAL", RELEASE, 1, "plain", owner)


def reentrant(owner):
    yield lambda: ask("EVAL", ENTER, 1, "reentrant", owner, TTL_S)
    yield lambda: ask("EVAL", ENTER, 1, "reentrant", owner, TTL_S)
    yield lambda: all(ask("EVAL", LEAVE, 1, "reentrant", owner) for _ in range(2))


def work(recipe):
    spans = []
    while not stopping.is_set():
        acquire, renew, release = recipe(uuid.uuid4().hex)
        sent = time.monotonic()
        if not acquire():
            time.sleep(0.005)
            continue
        since, renewed = time.monotonic(), time.monotonic()
        until = (renewed if renew() else sent) + TTL_S
        time.sleep(0.01)
        spans.append((since, min(until, time.monotonic())))
        any(release() for _ in range(5))
    return [(since, until) for since, until in spans if since < until]


with ThreadPoolExecutor(8) as pool:
    workers = {r: [pool.submit(work, r) for _ in range(4)] for r in (plain, reentrant)}
    sys.stdin.read()
    stopping.set()
    for recipe, futures in workers.items():
        spans = sorted(span for future in futures for span in future.result())
        for earlier, later in itertools.pairwise(spans):
            assert earlier[1] <= later[0], f"{recipe.__name__}: {earlier} and {later}"
        assert len(spans) >= 10, f"{recipe.__name__} was held only {len(spans)} times"
        print(f"{recipe.__name__}: {len(spans)} holds, and never two at once")
