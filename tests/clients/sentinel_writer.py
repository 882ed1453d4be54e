"""Writes through Sentinels with the settings of docs/failover.md, until its input closes and a write succeeds.

The arguments are redis-py or celery, and each Sentinel's HOST:PORT.
"""

import base64
import itertools
import json
import os
import select
import sys
import time

import redis
from celery import Celery
from kombu.exceptions import OperationalError
from redis.backoff import NoBackoff
from redis.retry import Retry

KEY = f"written{os.getpid()}"
ASKING = {"socket_timeout": 0.5, "socket_connect_timeout": 0.5, "retry": Retry(NoBackoff(), 0)}
WRITING = {"socket_timeout": 2, "socket_connect_timeout": 0.5}


def connect(addresses):
    sentinels = [(host, int(port)) for host, port in (address.split(":") for address in addresses)]
    return redis.Sentinel(sentinels, sentinel_kwargs=ASKING).master_for("mymaster", **WRITING)


def with_redis_py(addresses):
    master = connect(addresses)
    return (lambda number: master.rpush(KEY, number)), int


def with_celery(addresses):
    app = Celery(broker=";".join(f"sentinel://{address}" for address in addresses))
    app.conf.broker_transport_options = {
        "master_name": "mymaster",
        "sentinel_kwargs": ASKING,
        **WRITING,
    }

    def number_of(message):
        return json.loads(base64.b64decode(json.loads(message)["body"]))[0][0]

    return (lambda number: app.send_task("note", [number], queue=KEY)), number_of


def main(client, *addresses):
    write, number_of = {"redis-py": with_redis_py, "celery": with_celery}[client](addresses)
    write(0)
    print("writing", flush=True)
    acknowledged, errors, longest, wrote_at = {0}, 0, 0, time.monotonic()
    for number in itertools.count(1):
        is_last = select.select([sys.stdin], [], [], 0.005)[0]
        try:
            write(number)
        except (redis.RedisError, OperationalError):
            errors += 1
            continue
        acknowledged.add(number)
        longest, wrote_at = max(longest, time.monotonic() - wrote_at), time.monotonic()
        if is_last:
            break
    lost = acknowledged - set(map(number_of, connect(addresses).lrange(KEY, 0, -1)))
    result = {"acknowledged": len(acknowledged), "lost": len(lost), "errors": errors}
    print(json.dumps({**result, "longest_pause_s": round(longest, 2)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
