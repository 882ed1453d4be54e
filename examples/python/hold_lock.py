"""Holds a lock for longer than its TTL, with three calls: Acquire, Renew and Release."""

import sys
import time

import grpc

from generated import TIMEOUT_S, connect, load

TTL_MS = 3_000
WAIT_S = 60
STEPS = 8
STEP_S = 0.5


def main(channel: grpc.Channel) -> None:
    messages, stubs = load("locks")
    locks, leases = stubs.LocksStub(channel), stubs.LeasesStub(channel)

    request = messages.AcquireRequest(name=b"printer", ttl_ms=TTL_MS, wait_ms=WAIT_S * 1000)
    grant = locks.Acquire(request, timeout=WAIT_S + TIMEOUT_S)
    if not grant.acquired:
        sys.exit(f"others held the lock for {WAIT_S} s")

    for step in range(STEPS):
        # A renewal counts from when it was sent. It fails if the lease has ended.
        sent = time.monotonic()
        request = messages.RenewLeaseRequest(lease_id=grant.lease_id)
        renewal = leases.Renew(request, timeout=TIMEOUT_S)
        if time.monotonic() + STEP_S > sent + renewal.valid_ms / 1000:
            sys.exit("the renewal came too late to cover the next step")
        print(f"token {grant.token} step {step}", flush=True)
        time.sleep(STEP_S)

    request = messages.ReleaseRequest(lease_id=grant.lease_id, claim_id=grant.claim_id)
    locks.Release(request, timeout=TIMEOUT_S)


if __name__ == "__main__":
    with connect() as channel:
        main(channel)
