"""Watches a prefix, and prints the changes of a key that it puts, replaces and lets expire."""

import grpc

from generated import TIMEOUT_S, connect, load

PREFIX = b"config/"
KEY = PREFIX + b"colour"
WATCH_S = 60


def main(channel: grpc.Channel) -> None:
    messages, stubs = load("watch")
    request = messages.WatchRequest(filter=messages.Filter(key=PREFIX, prefix=True))
    responses = stubs.WatchesStub(channel).Watch(request, timeout=WATCH_S)
    # The first response says that the watch is in place.
    next(responses)

    kv_messages, kv_stubs = load("kv")
    kv = kv_stubs.KvStub(channel)
    kv.Put(kv_messages.PutRequest(key=KEY, value=b"red"), timeout=TIMEOUT_S)
    kv.Put(kv_messages.PutRequest(key=KEY, value=b"blue", ttl_ms=200), timeout=TIMEOUT_S)

    # To go on after a broken stream, keep each response's cursor and send it in a new request.
    for response in responses:
        for change in response.changes:
            print(f"{messages.ChangeKind.Name(change.kind)} {change.key!r} {change.value!r}")
            if change.kind == messages.CHANGE_KIND_EXPIRE:
                return


if __name__ == "__main__":
    with connect() as channel:
        main(channel)
