import itertools

import pytest
from harness import AGENTS, Agent, Cluster

import ringkeep

numbers = itertools.count()


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """A test that harms it mends it."""
    running = Cluster(tmp_path_factory.mktemp("cluster"))
    yield running
    running.kill()


@pytest.fixture
def namespace():
    return f"test{next(numbers)}"


@pytest.fixture(params=AGENTS)
def kind(request):
    """Each scenario runs with Python's threads, with asyncio, and in Node."""
    return request.param


@pytest.fixture
def spawn(cluster, namespace):
    agents = []

    def start(kind, endpoints=cluster.endpoints, **options):
        agents.append(Agent(kind))
        agents[-1].do("connect", endpoints=endpoints, options={"namespace": namespace, **options})
        return agents[-1]

    yield start
    for one in agents:
        one.kill()


@pytest.fixture
def agent(spawn, kind):
    return spawn(kind)


@pytest.fixture
def other(spawn, kind):
    """Another process, in another language."""
    return spawn("threads" if kind == "node" else "node")


@pytest.fixture
def rk(cluster, namespace):
    with ringkeep.connect(cluster.endpoints, namespace=namespace) as client:
        yield client


@pytest.fixture
def waiters(rk):
    return lambda name: (rk.execute("RK.LOCKINFO", name) or [0])[-1]
