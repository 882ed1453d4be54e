"""Adds a line to a note in an SQLite database, under a lock, fenced by the lock's token.

Usage: fenced_sql.py DATABASE

It takes the lock, reads the note, and waits for you to type the line. It never renews, so the wait
is like a pause of the process. Run a second copy meanwhile: that one gets the lock after 3 s, and
the database then refuses the first one's write, which would have undone the second's.
"""

import sqlite3
import sys
from contextlib import closing

import grpc

from generated import TIMEOUT_S, connect, load

NOTE = "shopping"
TTL_MS = 3_000
WAIT_S = 60


def read_note(database: sqlite3.Connection, token: int) -> str:
    """Stamps the row with the token before reading it, so no earlier holder can change it after."""
    with database:
        database.execute("CREATE TABLE IF NOT EXISTS notes (name PRIMARY KEY, body, token)")
        database.execute(
            "INSERT INTO notes VALUES (:name, '', :token)"
            " ON CONFLICT (name) DO UPDATE SET token = max(token, :token)",
            {"name": NOTE, "token": token},
        )
        (body,) = database.execute("SELECT body FROM notes WHERE name = ?", (NOTE,)).fetchone()
    return str(body)


def write_note(database: sqlite3.Connection, token: int, body: str) -> bool:
    """Returns False, and changes nothing, if a later holder has stamped the row."""
    with database:
        update = "UPDATE notes SET body = ? WHERE name = ? AND token = ?"
        return database.execute(update, (body, NOTE, token)).rowcount == 1


def main(channel: grpc.Channel, database: sqlite3.Connection) -> None:
    messages, stubs = load("locks")
    locks = stubs.LocksStub(channel)
    request = messages.AcquireRequest(name=NOTE.encode(), ttl_ms=TTL_MS, wait_ms=WAIT_S * 1000)
    grant = locks.Acquire(request, timeout=WAIT_S + TIMEOUT_S)
    if not grant.acquired:
        sys.exit(f"others held the lock for {WAIT_S} s")

    try:
        body = read_note(database, grant.token)
        print(f"token {grant.token} read {body!r}; type a line to add", flush=True)
        body += sys.stdin.readline()
        if not write_note(database, grant.token, body):
            sys.exit(f"token {grant.token} was refused: the lock has passed on; run this again")
        print(f"token {grant.token} wrote {body!r}")
    finally:
        try:
            request = messages.ReleaseRequest(lease_id=grant.lease_id, claim_id=grant.claim_id)
            locks.Release(request, timeout=TIMEOUT_S)
        except grpc.RpcError as error:
            # No harm: the lock ends with its lease, if it has not already.
            print(f"not released: {error.details()}", file=sys.stderr)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    try:
        with connect() as channel, closing(sqlite3.connect(sys.argv[1])) as database:
            main(channel, database)
    except sqlite3.Error as error:
        sys.exit(f"cannot use {sys.argv[1]!r} as a database: {error}")
