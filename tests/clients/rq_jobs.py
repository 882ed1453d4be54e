"""Sends jobs through RQ, and prints what became of them. The arguments begin HOST:PORT JOBS."""

import json
import sys

from redis import Redis
from rq import Queue, Worker

queue = Queue(connection=Redis.from_url(f"redis://{sys.argv[1]}"))
jobs = [queue.enqueue("operator.neg", number) for number in range(int(sys.argv[2]))]
Worker([queue], connection=queue.connection).work(burst=True, logging_level="WARNING")
lost = sum(job.return_value(refresh=True) != -number for number, job in enumerate(jobs))
print(json.dumps({"acknowledged": len(jobs), "lost": lost}))
