"""Sends jobs through Celery with the settings of docs/queues.md, and prints what became of them.

The arguments are HOST:PORT, how many jobs, and over how many seconds to send them.
"""

import collections
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from celery import Celery
from kombu.exceptions import OperationalError

# Longer than the visibility timeout, and the 100 s between a worker's looks for such jobs.
PATIENCE_S = 120

app = Celery("jobs", broker=f"redis://{os.environ.get('JOBS_ADDRESS') or sys.argv[1]}")
app.conf.update(task_acks_late=True, broker_transport_options={"visibility_timeout": 5})


@app.task(name="note")
def note(path, number):
    with open(path, "a") as log:
        log.write(f"{number}\n")


def send(path, jobs, seconds):
    began, acknowledged = time.monotonic(), set()
    for number in range(jobs):
        time.sleep(max(0, began + number / jobs * seconds - time.monotonic()))
        try:
            note.delay(path, number)
            acknowledged.add(number)
        except OperationalError:
            pass
    return acknowledged


def await_runs(path, acknowledged):
    runs, ran_at = collections.Counter(), time.monotonic()
    while acknowledged - runs.keys() and time.monotonic() < ran_at + PATIENCE_S:
        time.sleep(0.2)
        before, runs = runs, collections.Counter(map(int, Path(path).read_text().split()))
        ran_at = ran_at if runs == before else time.monotonic()
    return runs


def main(address, jobs, seconds):
    worker = subprocess.Popen(
        [sys.executable, "-B", "-m", "celery", "-A", "celery_jobs", "worker", "--concurrency=2"],
        cwd=Path(__file__).parent,
        env={**os.environ, "JOBS_ADDRESS": address},
        stdout=subprocess.DEVNULL,
    )
    try:
        with tempfile.NamedTemporaryFile() as log:
            acknowledged = send(log.name, int(jobs), int(seconds))
            runs = await_runs(log.name, acknowledged)
    finally:
        worker.terminate()
        worker.wait()
    lost, repeated = len(acknowledged - runs.keys()), sum(count > 1 for count in runs.values())
    print(json.dumps({"acknowledged": len(acknowledged), "lost": lost, "repeated": repeated}))


if __name__ == "__main__":
    main(*sys.argv[1:])
