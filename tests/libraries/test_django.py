"""The Django backend, and the shop of `examples/django` under gunicorn."""

import asyncio
import os
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import django
import pytest
from django.conf import settings
from django.core.cache import cache
from django.db import transaction
from harness import ROOT, address_of, is_listening, reserve_port, until

from ringkeep.django import atomic


@pytest.fixture(scope="module", autouse=True)
def configured(cluster):
    backend = {"BACKEND": "ringkeep.django.RingkeepCache", "LOCATION": cluster.endpoints}
    settings.configure(
        CACHES={"default": {**backend, "OPTIONS": {"namespace": "django"}}},
        DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}},
    )
    django.setup()


def test_the_backend_has_djangos_behaviour():
    assert [cache.add("a", (1, 2)), cache.add("a", 3), cache.get("a"), cache.get("b", 4)] == [
        True,
        False,
        (1, 2),
        4,
    ]
    assert cache.set_many({"n": 2**62, "none": None}, None) == cache.set_many({}) == []
    assert [cache.incr("n"), cache.decr("n", 3), asyncio.run(cache.aincr("n"))] == [
        2**62 + 1,
        2**62 - 2,
        2**62 - 1,
    ]
    assert cache.get_many(["a", "b", "none"]) == {"a": (1, 2), "none": None}
    assert [cache.get_or_set("c", None), cache.get_or_set("c", 1), "c" in cache] == [
        None,
        None,
        True,
    ]
    assert [
        asyncio.run(cache.aget_or_set("d", lambda: 5)),
        cache.get_or_set("d", 6),
        cache.incr("d"),
    ] == [5, 5, 6]
    assert [cache.get_or_set("e", 1, 0), cache.touch("a", 0), cache.touch("a"), "e" in cache] == [
        1,
        True,
        False,
        False,
    ]
    assert [
        cache.incr_version("d"),
        cache.get("d", version=2),
        cache.delete("n"),
        cache.delete("n"),
    ] == [2, 6, True, False]
    cache.set("c", 1, 0)
    with pytest.raises(ValueError, match="not found"):
        cache.incr("c")
    cache.clear()
    assert "none" not in cache


def test_a_set_or_a_delete_voids_a_load():
    assert cache.get_or_set("k", lambda: cache.delete("k") or "stale") == "stale"
    assert cache.get_or_set("k", lambda: cache.set("k", "set") or "stale") == "stale"
    assert cache.get("k") == "set"


def is_cached(key):
    first = cache.get_or_set(key, lambda: os.urandom(8))
    return cache.get_or_set(key, None) == first


def test_keys_are_held_until_the_outermost_transaction_ends():
    with transaction.atomic():
        with atomic(["row"]):
            assert not is_cached("row")
        assert not is_cached("row")
    assert is_cached("row")
    with pytest.raises(RuntimeError), transaction.atomic():
        with atomic(["row"]):
            assert not is_cached("row")
        raise RuntimeError
    until(lambda: is_cached("row"))


def test_the_shop_loads_once_and_never_shows_an_old_price(cluster, tmp_path):
    port = reserve_port()
    environment = {
        **os.environ,
        "SHOP_NODES": ",".join(cluster.endpoints),
        "SHOP_DATABASE": str(tmp_path / "db"),
    }
    command = [
        sys.executable,
        "-m",
        "gunicorn",
        "--preload",
        "--workers=4",
        "--threads=4",
        "--bind",
        address_of(port),
        "shop",
    ]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(path, data=None):
        with opener.open(f"http://{address_of(port)}/{path}", data) as response:
            return response.read().decode()

    with subprocess.Popen(
        command, cwd=ROOT / "examples/django", env=environment, stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            until(lambda: is_listening(port))
            with ThreadPoolExecutor(16) as pool:
                assert set(pool.map(ask, ["products/1"] * 64)) == {"Kettle: 250"}
                for price in range(300, 303):
                    ask("products/1/price", f"price={price}".encode())
                    assert set(pool.map(ask, ["products/1"] * 64)) == {f"Kettle: {price}"}
                sold = list(pool.map(lambda _: ask("products/1/sell", b""), range(30)))
                assert sorted(sold) == ["sold"] * 10 + ["sold out"] * 20
        finally:
            server.terminate()
        assert server.stdout.read().count("loading") == 4
