"""Runs what deploy/compose.yaml and deploy/kubernetes.yaml would, with no container engine.

Each container is the built binary with the Dockerfile's settings, in a network namespace and a
read-only root of its own. It gets a new address at each start, and its names follow through
/etc/hosts. Needs `cargo build` first, PyYAML, iproute2, curl and user namespaces.
"""

import itertools
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml

REPOSITORY = Path(__file__).resolve().parent.parent
DEPLOY = REPOSITORY / "deploy"
BINARY = (
    Path(os.environ.get("CARGO_TARGET_DIR", REPOSITORY / "target")).resolve() / "debug/ringkeep"
)
PATIENCE_S = 120
NAMESPACE = "shop"
ADDRESSES = (f"10.77.0.{n}" for n in itertools.count(2))

# $1 is the root, $2 the address, and the rest the command.
ENTER = """
root=$1 address=$2
shift 2
until ip link show eth0 >/dev/null 2>&1; do sleep 0.02; done
ip address add "$address/24" dev eth0
ip link set eth0 up
ip link set lo up
mount --bind "$root" "$root"
for dir in /lib /lib64 /proc /dev; do
    [ ! -e "$dir" ] || { mkdir -p "$root$dir" && mount --rbind "$dir" "$root$dir"; }
done
mount --bind "$root/data" "$root/data"
mount --bind "$BINARY" "$root/ringkeep"
mount --bind /etc/hosts "$root/etc/hosts"
mount -o remount,bind,ro "$root"
exec chroot "$root" "$@"
"""


def run(*command, **options):
    return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE, **options).stdout


def succeeds(*command):
    return subprocess.run(command, check=False, capture_output=True).returncode == 0


def until(what, holds):
    began = time.monotonic()
    while not holds():
        assert time.monotonic() < began + PATIENCE_S, f"gave up waiting until {what}"
        time.sleep(0.1)
    print(f"ok: {what}, after {time.monotonic() - began:.1f} s", flush=True)


def image():
    """The Dockerfile's entry point and variables."""
    lines = (DEPLOY / "Dockerfile").read_text().replace("\\\n", " ").splitlines()
    steps = dict(line.split(" ", 1) for line in lines if line[:1].isupper())
    [program] = json.loads(steps["ENTRYPOINT"])
    return f"/{program}", dict(pair.split("=", 1) for pair in steps["ENV"].split())


class Container:
    def __init__(self, root, names, arguments, variables):
        self.root, self.names, self.address, self.process = root, names, None, None
        program, own = image()
        self.command, self.variables = [program, *arguments], own | variables
        for name in ("data/lost+found", "etc"):
            (root / name).mkdir(parents=True)
        for name in ("ringkeep", "etc/hosts"):
            (root / name).touch()
        (root / "etc/nsswitch.conf").write_text("hosts: files\n")

    def start(self):
        self.address = next(ADDRESSES)
        variables = self.variables | {"PATH": os.environ["PATH"], "BINARY": str(BINARY)}
        enter = ["unshare", "-nm", "sh", "-ec", ENTER, "sh", self.root, self.address]
        with open(f"{self.root}.log", "a") as log:
            self.process = subprocess.Popen(
                enter + self.command, env=variables, stdout=log, stderr=log
            )
        pid = self.process.pid
        while os.readlink(f"/proc/{pid}/ns/net") == os.readlink("/proc/self/ns/net"):
            time.sleep(0.01)
        run(*f"ip link add v{pid} type veth peer name eth0 netns {pid}".split())
        run(*f"ip link set v{pid} master br0 up".split())

    def stop(self, gently):
        if self.process:
            (self.process.terminate if gently else self.process.kill)()
            assert self.process.wait() == 0 or not gently, "a stop did not end well"
            self.process = None


def restart(containers, some, gently=False, meanwhile=lambda: None):
    for container in some:
        container.stop(gently)
    meanwhile()
    for container in some:
        container.start()
    hosts = (f"{one.address} {' '.join(one.names)}\n" for one in containers)
    Path("/etc/hosts").write_text("".join(hosts))


def exercise(containers, client, is_ready):
    def ringkeep(*arguments):
        return [
            BINARY,
            *arguments,
            *client,
            "--endpoints",
            ",".join(f"{c.address}:7400" for c in containers),
        ]

    def is_whole():
        assert all(one.process.poll() is None for one in containers), "a container has ended"
        status = subprocess.run(
            ringkeep("cluster", "status", "--json"), check=False, capture_output=True
        )
        report = json.loads(status.stdout or "{}")
        return report.get("healthy") and not report["moving"] and all(map(is_ready, containers))

    def await_whole(what):
        until(what, is_whole)
        assert run(*ringkeep("get", "greeting")).strip() == "hello"

    def wipe():
        for entry in (containers[1].root / "data").iterdir():
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()

    def damage():
        (containers[2].root / "data/log/manifest").write_text("?")

    try:
        restart(containers, containers)
        until("the cluster has formed", is_whole)
        run(*ringkeep("put", "greeting", "hello"))
        for container in containers:
            restart(containers, [container], gently=True)
            await_whole("one is back at a new address")
        restart(containers, containers)
        await_whole("all are back at new addresses")
        restart(containers, containers[1:2], meanwhile=wipe)
        await_whole("one with a new volume has taken its place")
        restart(containers, containers[2:], meanwhile=damage)
        await_whole("a damaged one has mended itself")
        run(*ringkeep("cluster", "verify"))
    except BaseException:
        for container in containers:
            print(Path(f"{container.root}.log").read_text()[-3000:], file=sys.stderr)
        raise
    finally:
        for container in containers:
            container.stop(gently=False)


def compose(scratch):
    services = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
    containers = [
        Container(scratch / name, [name], shlex.split(service["command"]), service["environment"])
        for name, service in services.items()
    ]
    exercise(
        containers,
        ["--via-proxy"],
        lambda one: succeeds("curl", "-sf", f"http://{one.address}:7600/readyz"),
    )


def kubernetes(scratch):
    text = (DEPLOY / "kubernetes.yaml").read_text()
    objects = {
        (one["kind"], one["metadata"]["name"]): one["spec"] for one in yaml.safe_load_all(text)
    }
    stateful = objects["StatefulSet", "ringkeep"]
    service, labels = stateful["serviceName"], stateful["template"]["metadata"]["labels"]
    assert objects["Service", service]["publishNotReadyAddresses"]
    assert stateful["podManagementPolicy"] == "Parallel"
    assert all(
        spec["selector"].get("matchLabels", spec["selector"]) == labels for spec in objects.values()
    )
    [spec] = stateful["template"]["spec"]["containers"]
    mounts = {mount["name"]: mount["mountPath"] for mount in spec["volumeMounts"]}
    assert mounts["data"] == image()[1]["RINGKEEP_DATA_DIR"]
    ports = {port["name"]: port["containerPort"] for port in spec["ports"]}

    run(BINARY, *re.search(r"^#\s+ringkeep (.*)$", text, re.MULTILINE)[1].split(), cwd=scratch)
    secret = scratch / re.search(r"--from-file=(\S+)", text)[1]

    def pod(name):
        fields = {"metadata.name": name, "metadata.namespace": NAMESPACE}
        variables = {
            v["name"]: fields[v["valueFrom"]["fieldRef"]["fieldPath"]] for v in spec["env"]
        }
        arguments = [
            re.sub(r"\$\((\w+)\)", lambda found: variables[found[1]], a) for a in spec["args"]
        ]
        names = [f"{name}.{service}", f"{name}.{service}.{NAMESPACE}.svc"]
        container = Container(scratch / name, names, arguments, variables)
        shutil.copytree(secret, container.root / mounts["tls"].lstrip("/"))
        return container

    def passes(container, probe):
        get = spec[probe]["httpGet"]
        url = f"{get['scheme'].lower()}://{container.address}:{ports[get['port']]}{get['path']}"
        # The kubelet does not check certificates either.
        return succeeds(
            "curl", "-sfk", "--max-time", str(spec[probe].get("timeoutSeconds", 1)), url
        )

    probes = ("startupProbe", "livenessProbe", "readinessProbe")
    pods = [pod(f"ringkeep-{n}") for n in range(stateful["replicas"])]
    exercise(
        pods,
        ["--tls-dir", scratch / "certs/admin"],
        lambda one: all(passes(one, p) for p in probes),
    )


def main():
    if sys.argv[1:] != ["--inside"]:
        os.execvp("unshare", ["unshare", "-rnm", sys.executable, __file__, "--inside"])
    for variable in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[variable]
    for step in ("link add br0 type bridge", "address add 10.77.0.1/24 dev br0", "link set br0 up"):
        run("ip", *step.split())
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        (scratch / "hosts").touch()
        run("mount", "--bind", scratch / "hosts", "/etc/hosts")
        for deployment in (compose, kubernetes):
            print(f"=== {deployment.__name__}", flush=True)
            deployment(scratch)


if __name__ == "__main__":
    main()
