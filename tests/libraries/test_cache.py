"""The cache's promises. Each scenario runs in every language."""

import subprocess
import time

import pytest
from harness import AGENTS, Failed, until


def test_a_value_and_not_found_are_cached_for_every_language(agent, other):
    row = {"name": "Ünï ☕", "price": 2.5, "tags": [None, True, 7]}
    assert [agent.read("k", row), other.read("k", "new"), agent.read("k", "new")] == [row] * 3
    assert [agent.read("none", None), other.read("none", "new")] == [None, None]
    assert [
        agent.read("brief", None, not_found_ttl=0),
        agent.read("brief", 0),
        agent.read("brief", 1),
    ] == [None, 0, 0]


def test_ttls_have_jitter(agent, spawn, namespace):
    keys = [str(number) for number in range(30)]
    agent.do("read", keys=keys, value=1, options={"ttl": 10_000})
    inspector = spawn("threads", namespace=f"{namespace}.cache")
    ttls = [inspector.do("execute", command=["TTL", key]) for key in keys]
    assert 8_900 < min(ttls) < max(ttls) - 300 and max(ttls) <= 10_000


def test_what_a_codec_cannot_read_is_replaced(agent):
    assert agent.read("k", "{not json", codec="raw") == "{not json"
    assert [agent.read("k", [1]), agent.read("k", [2]), agent.read("k", "", codec="raw")] == [
        [1],
        [1],
        "[1]",
    ]


def test_a_value_past_the_limit_is_returned_and_not_cached(agent):
    assert len(agent.read("k", "x" * (9 << 20))) == 9 << 20
    assert agent.read("k", "small") == "small"


@pytest.mark.parametrize(
    "way", [("key", ["a:1"]), ("tag", ["t"]), ("prefix", ["a:"]), ("all", [])], ids=str
)
def test_an_invalidation_drops_a_value_and_voids_a_load(agent, other, way):
    finish = agent.hold("read", "load", keys=["a:1"], value="old", options={"tags": ["t"]})
    other.do("invalidate", kind=way[0], names=way[1])
    assert finish()["values"] == ["old"]
    assert agent.read("a:1", "new", tags=["t"]) == "new"
    other.do("set", key="a:1", value="set", options={"tags": ["t"]})
    assert agent.read("a:1", "new", tags=["t"]) == "set"
    agent.do("invalidate", kind=way[0], names=way[1])
    assert agent.read("a:1", "newer") == "newer"


def test_nothing_is_cached_during_an_update(agent, other):
    agent.read("k", "old")
    finish = agent.hold("update", "write", keys=["k", "j"])
    assert [other.read("k", "during"), other.read("k", "later"), agent.read("k", "own")] == [
        "during",
        "later",
        "own",
    ]
    finish()
    assert [other.read("k", "new"), agent.read("k", "newer")] == ["new", "new"]
    with pytest.raises(Failed, match="the write failed"):
        agent.do("update", keys=["k"], fails=True)
    assert other.read("k", "after") == "after"


def test_a_failed_or_dead_loader_passes_its_turn_on(agent, other):
    finish = agent.hold("read", "load", keys=["k"], value=1, options={}, fails=True)
    waiting = other.start("read", keys=["k"], value=2, options={})
    with pytest.raises(Failed, match="the loader failed"):
        finish()
    assert waiting()["values"] == [2]
    agent.hold("read", "never", keys=["j"], value=1, options={})
    with pytest.raises(Failed, match="^TimedOut"):
        other.read("j", 2, timeout=0.3)
    agent.kill()
    assert other.read("j", 2) == 2


def test_misses_go_to_one_call_of_the_loader(agent, other):
    other.read("a", "cached")
    finish = other.hold("read", "load", keys=["b"], value="theirs", options={})
    result = agent.start("read_many", ids=["a", "b", "c", "d", "c"], rows={"a": 1, "b": 2, "c": 3})
    time.sleep(0.3)
    finish()
    assert result() == [{"a": "cached", "b": "theirs", "c": 3}, [["c", "d"]]]
    ids = [f"row{number}" for number in range(3_000)]
    rows = dict.fromkeys(ids, "x" * 100)
    assert agent.do("read_many", ids=ids, rows=rows) == [rows, [sorted(ids)]]


def test_one_reader_refreshes_while_the_others_get_the_old_value(agent, other):
    options = {"stale_while_revalidate": 600}
    agent.read("k", "old", ttl=0.05, **options)
    time.sleep(0.1)
    assert agent.do("read", keys=["k"], value=0, options=options, fails=True)["values"] == ["old"]
    time.sleep(1)
    finish = agent.hold("read", "refresh", keys=["k"], value="new", options=options)
    assert other.read("k", "never", **options) == "old"
    assert finish()["values"] == ["new"]
    assert other.read("k", "never") == "new"
    assert agent.read("k", "early", ttl=1_000, refresh_ahead=400) == "early"


def test_a_filter_keeps_absent_ids_from_the_loader_and_learns_of_updates(agent):
    agent.do("cache", options={}, items=["there"])
    assert [agent.read("there", 1), agent.read("absent", 1)] == [1, None]
    agent.do("update", keys=["absent"])
    assert agent.read("absent", 2) == 2


def test_an_invalidation_is_repeated_for_a_lagging_replica(agent):
    agent.do("cache", options={"repeat_after": 1})
    agent.do("update", keys=["k"])
    agent.read("k", "lagging")
    until(lambda: agent.read("k", "caught up") == "caught up")


def test_bad_input_is_refused_and_harms_no_other_call(agent):
    with pytest.raises(Failed, match="^Refused.*key"):
        agent.read("k" * 9_000, 1)
    with pytest.raises(Failed, match="^TypeError"):
        agent.do("update", keys="product:7")
    with pytest.raises(Failed, match="^TypeError"):
        agent.read(7, 1)
    with pytest.raises(Failed, match="^TypeError.*time_?to_?[Ll]ive|^TypeError.*timeToLive"):
        agent.read("k", 1, time_to_live=5)
    assert agent.read("k", 1) == 1


def test_a_slow_writer_keeps_its_hold(spawn):
    agents = {kind: spawn(kind) for kind in AGENTS}
    finishes = [one.hold("update", "write", keys=[kind]) for kind, one in agents.items()]
    time.sleep(11)
    for (kind, one), finish in zip(agents.items(), finishes, strict=True):
        assert [one.read(kind, 1), one.read(kind, 2)] == [1, 2]
        finish()


def test_200_callers_in_three_languages_share_one_load_of_7_seconds(cluster, spawn, namespace):
    """Each language loads one of the keys, and the others wait for it."""
    agents = {kind: spawn(kind, namespace="default") for kind in AGENTS}

    def in_rust(key):
        command = ["stampede", key, "50", "7000"]
        return subprocess.Popen(command, env=cluster.environment, stdout=subprocess.PIPE, text=True)

    def crowd(kind, key):
        return agents[kind].start(
            "read", keys=[key] * 50, value={"by": kind}, options={}, delay=7, gate=key
        )

    keys = {first: f"{namespace}:{first}" for first in [*AGENTS, "rust"]}
    programs = {"rust": in_rust(keys["rust"])}
    assert programs["rust"].stdout.readline() == "loading\n"
    results = {(kind, kind): crowd(kind, keys[kind]) for kind in AGENTS}
    for kind, one in agents.items():
        one.at(keys[kind])
        for key in keys.values():
            one.do("open", gate=key)
    programs |= {first: in_rust(keys[first]) for first in AGENTS}
    results |= {
        (kind, first): crowd(kind, keys[first])
        for kind in AGENTS
        for first in keys
        if first != kind
    }
    for (kind, first), result in results.items():
        assert (result()["loads"], result()["values"]) == (kind == first, [{"by": first}] * 50)
    for first, program in programs.items():
        assert program.stdout.read() == f"loaded by {first}\n" * 50 and program.wait() == 0
