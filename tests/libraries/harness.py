"""Real clusters on loopback, and agents that use them in each language."""

import itertools
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
PATIENCE = 60
AGENTS = {
    "threads": [sys.executable, HERE / "agent.py", "threads"],
    "asyncio": [sys.executable, HERE / "agent.py", "asyncio"],
    "node": ["node", HERE / "agent.mjs"],
}


def until(holds):
    deadline = time.monotonic() + PATIENCE
    while not (result := holds()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return result


def reserve_port():
    """Bound and never listening, so that a node can bind it too, and no one gets it by chance."""
    port = socket.socket()
    port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    port.bind(("127.0.0.1", 0))
    return port


def address_of(port):
    return f"127.0.0.1:{port.getsockname()[1]}"


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(port.getsockname()) == 0


class Cluster:
    def __init__(self, folder, nodes=3, is_secure=False):
        self.folder, self._ports = folder, [reserve_port() for _ in range(2 * nodes)]
        self.grpc = [address_of(port) for port in self._ports[:nodes]]
        self.endpoints = [address_of(port) for port in self._ports[nodes:]]
        self.environment = {**os.environ, "RINGKEEP_ENDPOINTS": ",".join(self.grpc)}
        self._flags, self.nodes = [], {}
        if is_secure:
            self.command("certs", folder / "certs", "127.0.0.1")
            self._flags = ["--tls-dir", folder / "certs/node-127.0.0.1"]
            self.environment["RINGKEEP_TLS_DIR"] = str(folder / "certs/admin")
        for node in range(nodes):
            self.start(node)
        self.command("cluster", "init", *self.grpc, "--replicas", str(nodes))

    def start(self, node):
        serve = ["ringkeep", "serve", "--data-dir", self.folder / f"node-{node}", *self._flags]
        serve += ["--listen", self.grpc[node], "--resp-listen", self.endpoints[node]]
        with open(self.folder / f"node-{node}.log", "a") as log:
            self.nodes[node] = subprocess.Popen(serve, stdout=subprocess.PIPE, stderr=log)
        assert self.nodes[node].stdout.readline()

    def kill(self, *nodes):
        for node in nodes or list(self.nodes):
            with self.nodes.pop(node) as process:
                process.kill()

    def signal(self, number, *nodes):
        for node in nodes:
            self.nodes[node].send_signal(number)

    def command(self, *args, check=True):
        return subprocess.run(
            ["ringkeep", *args], env=self.environment, capture_output=True, text=True, check=check
        )

    def await_health(self):
        until(lambda: self.command("cluster", "status", "--check", check=False).returncode == 0)

    def kill_each_in_turn(self, rounds=1):
        for node in [0, 1, 2] * rounds:
            time.sleep(1)
            self.kill(node)
            time.sleep(1.5)
            self.start(node)
            self.await_health()


class Failed(Exception):
    """A step's error. Its text starts with the name of its class."""


class Agent:
    def __init__(self, kind):
        self.process = subprocess.Popen(
            AGENTS[kind], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self._ids, self.heard = itertools.count(), {}
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self):
        for message in map(json.loads, self.process.stdout):
            self.heard[message["at"]] = message

    def start(self, step, **given):
        """Returns a function that waits for the result."""
        number = next(self._ids)
        print(
            json.dumps({"id": number, "step": step, "given": given}),
            file=self.process.stdin,
            flush=True,
        )

        def result():
            message = self.at(number)
            if "error" in message:
                raise Failed(f"{message['error']}: {message['message']}")
            return message["result"]

        return result

    def do(self, step, **given):
        return self.start(step, **given)()

    def at(self, gate):
        return until(lambda: self.heard.get(gate))

    def read(self, key, value, **options):
        """`value` is what the loader would find now."""
        return self.do("read", keys=[key], value=value, options=options)["values"][0]

    def hold(self, step, gate, **given):
        """Runs a step up to its gate. Returns a function that lets it end."""
        result = self.start(step, gate=gate, **given)
        self.at(gate)

        def finish():
            self.do("open", gate=gate)
            return result()

        return finish

    def pause(self):
        self.process.send_signal(signal.SIGSTOP)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    def kill(self):
        self.process.kill()
        self.process.wait()
