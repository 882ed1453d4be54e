"""The locks' promises. Each scenario runs in every language."""

import time

import pytest
from harness import Failed, until


def is_free(agent, name, **options):
    try:
        return bool(agent.do("lock", name=name, options={"wait": 0, **options}))
    except Failed as error:
        assert str(error).startswith("NotAcquired"), error
        return False


def test_waiters_are_served_in_order_with_rising_tokens(agent, other, waiters):
    release = agent.hold("lock", "first", name="k", options={})
    results = []
    for place, one in enumerate([other, agent, other, agent], 1):
        results.append(one.start("lock", name="k", options={}))
        until(lambda place=place: waiters("k") == place)
    assert not is_free(agent, "k") and not is_free(agent, "k", wait=0.2)
    until(lambda: waiters("k") == 4)
    tokens = [release(), *(result() for result in results)]
    assert tokens == sorted(set(tokens)) and is_free(agent, "k")


def test_a_lock_outlives_its_ttl_and_not_its_process(agent, other):
    agent.hold("lock", "held", name="k", options={"ttl": 2})
    assert not is_free(other, "k", wait=3)
    agent.kill()
    assert is_free(other, "k", wait=30)


def test_readers_share_and_a_semaphore_counts(agent, other):
    release = agent.hold("lock", "reads", name="k", options={"shared": True})
    assert is_free(other, "k", shared=True) and not is_free(other, "k")
    release()
    agent.hold("lock", "two", name="s", options={"size": 3, "permits": 2})
    assert is_free(other, "s", size=3) and not is_free(other, "s", size=3, permits=2)
    with pytest.raises(Failed, match="^Refused"):
        agent.do("lock", name="s", options={"size": 4})


def test_an_election_is_observed(agent, other):
    observing = agent.start("observe", name="boss", count=3)
    assert agent.at("leader 0")["value"] is None
    resign = agent.hold("lock", "leads", name="boss", options={"value": "first"})
    assert agent.at("leader 1")["value"] == "first"
    other.start("lock", gate="leads", name="boss", options={"value": "second"})
    time.sleep(0.5)
    resign()
    assert agent.at("leader 2")["value"] in ("second", None)
    observing()
    other.at("leads")


def test_a_holder_hears_of_a_break_before_the_next_grant(cluster, namespace, agent, other):
    finish = agent.hold("lock", "held", name="k", options={"ttl": 3}, writes=["k", "stale"])
    other.start("lock", gate="next", name="k", options={})
    cluster.command("locks", "break", "k", "--namespace", namespace)
    assert agent.at("lost held")["time"] < other.at("next")["time"]
    with pytest.raises(Failed, match="^LockLost"):
        finish()
    assert other.do("execute", command=["GET", "k"]) is None


def test_a_command_that_may_have_written_is_no_refusal_and_none_changes_a_connection(agent):
    with pytest.raises(Failed, match="^CommandFailed"):
        agent.do("execute", command=["EVAL", "redis.call('incr', 'n') error('late')", 0])
    for command in (
        ["select", 1],
        ["MULTI"],
        ["BLPOP", "k", 0],
        ["XREAD", "BLOCK", 0, "STREAMS", "k", "$"],
    ):
        with pytest.raises(Failed, match="a connection of its own"):
            agent.do("execute", command=command)
    assert agent.do("execute", command=["GET", "n"]) == "1"
