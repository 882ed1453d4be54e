"""Stock libraries with their default settings. The arguments are the nodes' Redis ports."""

import sys

import django
import flask
import flask_session
import limits
import redis
from django.conf import settings
from django.core.cache import cache

ADDRESSES = sys.argv[1:]


def django_caches_in_its_own_database():
    backend = "django.core.cache.backends.redis.RedisCache"
    location = f"redis://{ADDRESSES[0]}/1"
    settings.configure(CACHES={"default": {"BACKEND": backend, "LOCATION": location}})
    django.setup()
    bystander = redis.from_url(f"redis://{ADDRESSES[1]}")
    bystander.set("elsewhere", 1)
    prices = {f"price:{n}": n for n in range(40)}
    cache.set_many(prices, 600)
    assert cache.get_many(prices) == prices
    assert cache.incr("price:7") == 8
    cache.clear()
    assert cache.get_many(prices) == {}
    assert bystander.exists("elsewhere")


def flask_keeps_a_session_across_nodes():
    def browser_at(address):
        app = flask.Flask(address)
        app.config["SESSION_TYPE"] = "redis"
        app.config["SESSION_REDIS"] = redis.from_url(f"redis://{address}")
        flask_session.Session(app)

        @app.get("/")
        def visit():
            flask.session["visits"] = flask.session.get("visits", 0) + 1
            return str(flask.session["visits"])

        return app.test_client()

    here, there = map(browser_at, ADDRESSES[:2])
    assert here.get("/").text == "1"
    there.set_cookie("session", here.get_cookie("session").value)
    assert there.get("/").text == "2"


def limits_counts_hits_from_every_node():
    rule = limits.parse("2/day")
    stores = [limits.storage.storage_from_string(f"redis://{a}") for a in ADDRESSES]
    limiters = [limits.strategies.MovingWindowRateLimiter(store) for store in stores]
    assert [limiter.hit(rule, "ada") for limiter in limiters] == [True, True, False]
    assert stores[0].reset() == 1
    assert limiters[2].hit(rule, "ada")


def a_cluster_client_finds_the_leaders():
    cluster = redis.RedisCluster.from_url(f"redis://{ADDRESSES[0]}")
    # The others are named with their cluster ports.
    assert len({node.name for node in cluster.get_primaries()} & set(ADDRESSES)) == 1
    pipeline = cluster.pipeline()
    for n in range(40):
        pipeline.hset(f"user:{n}", "n", n)
    assert pipeline.execute() == [1] * 40
    assert cluster.eval("return redis.call('hget', KEYS[1], 'n')", 1, "user:9") == b"9"


django_caches_in_its_own_database()
flask_keeps_a_session_across_nodes()
limits_counts_hits_from_every_node()
a_cluster_client_finds_the_leaders()
