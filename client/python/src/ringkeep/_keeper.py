"""Renewals, on threads of their own, so that neither a slow loader nor a blocked event loop delays them."""

import heapq
import itertools
import logging
import threading
import time
from collections.abc import Callable

log = logging.getLogger("ringkeep")

RENEWALS_PER_TTL = 4
RETRY_PAUSE = 0.05


class Job:
    """Its step returns in how many seconds to run again, or `None`."""

    def __init__(self, step: Callable[[], float | None]) -> None:
        self.step: Callable[[], float | None] | None = step

    def cancel(self) -> None:
        self.step = None


class Keeper:
    """One thread keeps time, and each step gets another, so that a stalled one holds up none."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._due: list[tuple[float, int, Job]] = []
        self._order = itertools.count()
        self._is_running = False

    def start(self, delay: float, step: Callable[[], float | None]) -> Job:
        job = Job(step)
        self._schedule(delay, job)
        return job

    def _schedule(self, delay: float, job: Job) -> None:
        with self._changed:
            heapq.heappush(self._due, (time.monotonic() + delay, next(self._order), job))
            if not self._is_running:
                threading.Thread(target=self._keep_time, name="ringkeep", daemon=True).start()
                self._is_running = True
            elif self._due[0][2] is job:
                self._changed.notify()

    def _keep_time(self) -> None:
        with self._changed:
            while self._due:
                left = self._due[0][0] - time.monotonic()
                if left > 0:
                    self._changed.wait(left)
                elif (job := heapq.heappop(self._due)[2]).step:
                    try:
                        threading.Thread(target=self._run, args=[job], daemon=True).start()
                    except RuntimeError:
                        # The process has no thread to spare just now.
                        self._schedule(RETRY_PAUSE, job)
            self._is_running = False

    def _run(self, job: Job) -> None:
        step = job.step
        if step and (delay := step()) is not None:
            self._schedule(delay, job)
