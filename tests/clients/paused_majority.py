"""redis-py with its defaults, which send a command again after 5 s, while no shard has a quorum.

The arguments are the nodes' Redis ports. A line on standard input says that all but the first are
paused, and they run again after 7 s.
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

import redis

PORTS = [int(address.split(":")[1]) for address in sys.argv[1:]]
KEYS = [f"key{number}" for number in range(36)]
CLIENTS = [redis.Redis("127.0.0.1", PORTS[number % 3]) for number in range(len(KEYS))]


def attempt(number):
    """Returns the reply or the first word of the error, and how long that took."""
    client, key, began = CLIENTS[number], KEYS[number], time.monotonic()
    try:
        reply = client.incr(key) if number % 2 else client.set(key, 1, nx=True)
    except redis.ResponseError as error:
        reply = str(error).split()[0]
    return reply, time.monotonic() - began


assert all(client.ping() for client in CLIENTS)
assert not any(CLIENTS[0].mget(KEYS))
print("connected", flush=True)
sys.stdin.readline()
with ThreadPoolExecutor(len(KEYS)) as pool:
    outcomes = list(pool.map(attempt, range(len(KEYS))))

slowest = max(seconds for _, seconds in outcomes[::3])
print(f"the running node's slowest answer took {slowest:.2f} s")
assert slowest < 4
for client, key, (reply, _) in zip(CLIENTS, KEYS, outcomes, strict=True):
    value = client.get(key)
    if reply == "UNKNOWN":
        assert value in (None, b"1"), (key, value)
    elif isinstance(reply, str):
        assert value is None, (key, reply, value)
    else:
        assert (reply, value) == (1, b"1"), (key, reply, value)
