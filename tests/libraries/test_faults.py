"""The promises hold while nodes die and freeze, and replies are lost. In every language."""

import contextlib
import itertools
import json
import os
import signal
import socket
import threading

import pytest
from harness import AGENTS, Cluster, Failed, until

ROUNDS = int(os.environ.get("KILL_ROUNDS", "1"))


@pytest.fixture
def losing_proxy(cluster):
    """Passes a command with the given word to a node once, and drops the connection for its reply."""
    listener, words = socket.create_server(("127.0.0.1", 0)), []

    def relay(client):
        host, port = cluster.endpoints[0].split(":")
        with (
            client,
            socket.create_connection((host, int(port))) as node,
            contextlib.suppress(OSError),
        ):
            doomed = threading.Event()

            def answer():
                with contextlib.suppress(OSError):
                    while (data := node.recv(65536)) and not doomed.is_set():
                        client.sendall(data)
                    client.shutdown(socket.SHUT_RDWR)

            threading.Thread(target=answer, daemon=True).start()
            while data := client.recv(65536):
                if words and words[0] in data:
                    words.pop(0)
                    doomed.set()
                node.sendall(data)

    def accept():
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=relay, args=[listener.accept()[0]], daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    with listener:
        yield f"127.0.0.1:{listener.getsockname()[1]}", words


def test_a_lost_reply_leaves_no_lock_behind_and_repeats_no_write(spawn, kind, losing_proxy, rk):
    address, words = losing_proxy
    agent = spawn(kind, [address])
    words += [b"RK.LEASE", b"RK.CLAIM", b"RK.REVOKE"]
    assert agent.do("lock", name="k", options={"ttl": 3_600, "wait": 0})
    assert words == [] and rk.execute("RK.LOCKINFO", "k") is None
    words.append(b"INCR")
    with pytest.raises(Failed, match="^OutcomeUnknown"):
        agent.do("execute", command=["INCR", "n"])
    assert agent.do("execute", command=["GET", "n"]) == "1"


def test_no_stale_value_after_an_update_returns_while_nodes_are_killed(cluster, spawn, tmp_path):
    for name in [*AGENTS, *(f"{kind}.returned" for kind in AGENTS)]:
        (tmp_path / name).write_text("0")
    agents = {kind: spawn(kind) for kind in AGENTS}
    results = [
        one.start("race", folder=str(tmp_path), own=kind, keys=list(AGENTS))
        for kind, one in agents.items()
    ]
    cluster.kill_each_in_turn(ROUNDS)
    for one in agents.values():
        one.do("open", gate="race")
    for kind, counts in zip(AGENTS, (result() for result in results), strict=True):
        print(kind, counts)
        assert (
            counts["stale"] == 0
            and counts["updates"] > 10
            and counts["reads"] > counts["loads"] > 10
        )


def test_a_counter_never_has_two_running_holders_and_a_paused_one_is_fenced(cluster, spawn, kind):
    paused, agent = spawn(kind), spawn(kind)
    finish = paused.hold("lock", "held", name="counter", options={"ttl": 3}, writes=["n", "-1000"])
    counting = agent.start("count", tasks=8)
    paused.pause()
    cluster.kill_each_in_turn(ROUNDS)
    until(lambda: agent.do("execute", command=["GET", "n"]))
    paused.resume()
    with pytest.raises(Failed, match="^LockLost"):
        finish()
    agent.do("open", gate="count")
    spans, outcomes = sorted(counting()["spans"]), counting()["outcomes"]
    assert all(a[1] < b[0] and a[2] < b[2] for a, b in itertools.pairwise(spans))
    written = [outcome for outcome in outcomes if isinstance(outcome, int)]
    total = int(agent.do("execute", command=["GET", "n"]))
    print(kind, len(written), "counted,", outcomes.count("unknown"), "unknown")
    assert (
        10 < len(set(written)) == len(written) <= total <= len(written) + outcomes.count("unknown")
    )


def test_locks_and_places_in_queues_survive_each_node_freezing(cluster, spawn, waiters):
    agents = {kind: spawn(kind) for kind in AGENTS}
    releases = [one.hold("lock", "held", name=kind, options={}) for kind, one in agents.items()]
    waiting = [one.start("lock", name=kind, options={}) for kind, one in agents.items()]
    until(lambda: all(waiters(kind) == 1 for kind in AGENTS))
    for node in range(3):
        cluster.signal(signal.SIGSTOP, node)
        try:
            assert [one.read(f"{kind}{node}", 1) for kind, one in agents.items()] == [1, 1, 1]
            for one in agents.values():
                one.do("update", keys=["k"])
        finally:
            cluster.signal(signal.SIGCONT, node)
        cluster.await_health()
    assert all(release() < result() for release, result in zip(releases, waiting, strict=True))


@pytest.mark.parametrize("dead", [[0, 1], [0, 1, 2]], ids=["majority", "all"])
def test_an_outage_caps_loads_refuses_updates_and_ends_locks(cluster, spawn, dead):
    agents = [spawn(kind, timeout=1) for kind in AGENTS]
    for number, one in enumerate(agents):
        one.read("k", "cached")
        one.hold("lock", "held", name=str(number), options={"ttl": 2})
    cluster.kill(*dead)
    try:
        keys = [str(number) for number in range(60)]
        for result in [
            one.start("read", keys=keys, value=1, options={}, delay=0.2) for one in agents
        ]:
            assert result()["values"] == [1] * 60 and result()["peak"] <= 16
        for one in agents:
            assert one.do("read", keys=["hot"] * 40, value=1, options={}, delay=0.5)["loads"] < 20
            one.at("lost held")
            with pytest.raises(Failed, match="^Unavailable"):
                one.do("update", keys=["other"], gate="never")
    finally:
        for node in dead:
            cluster.start(node)
        cluster.await_health()
    for one in agents:
        until(lambda one=one: one.read("k", "loaded") == "cached")


def test_tls_and_users(spawn, kind, tmp_path):
    secure = Cluster(tmp_path, nodes=1, is_secure=True)
    try:
        made = secure.command("user", "set", "app", "--right", "write:shop*", "--json")
        ca = tmp_path / "certs/client/ca.pem"
        ca.write_bytes(b"\xef\xbb\xbf" + ca.read_bytes().replace(b"\n", b"\r\n"))
        login = {"user": "app", "password": json.loads(made.stdout)["password"], "tls_ca": str(ca)}
        agent = spawn(kind, secure.endpoints, namespace="shop", **login)
        assert [agent.read("k", 1), agent.read("k", 2)] == [1, 1]
        assert agent.do("lock", name="k", options={}, writes=["k", "v"])
        with pytest.raises(Failed, match="^Refused"):
            spawn(kind, secure.endpoints, **login).read("k", 1)
        with pytest.raises(Failed, match="^Refused"):
            spawn(kind, secure.endpoints, **{**login, "password": "not the password"})
        secure.command("certs", tmp_path / "strangers", "127.0.0.1")
        with pytest.raises(Failed, match="^Unavailable.*certificate"):
            spawn(
                kind,
                secure.endpoints,
                **{**login, "tls_ca": str(tmp_path / "strangers/client/ca.pem")},
                timeout=0.2,
            )
    finally:
        secure.kill()
