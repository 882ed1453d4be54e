"""Puts and gets a key with a generated client, through a node that does not lead the key.

Usage: put_get.py HOST:PORT

Any node takes any call. The search for a follower is only here to show that.
"""

import binascii
import importlib
import sys
import tempfile
from pathlib import Path
from types import ModuleType

import grpc
from grpc_tools import protoc  # type: ignore[import-untyped]

PROTO_DIR = Path(__file__).resolve().parents[2] / "proto"
SLOTS = 16_384
TIMEOUT_S = 15
KEY = b"greeting"
VALUE = b"hello from Python"


def generate(name: str) -> tuple[ModuleType, ModuleType]:
    """Returns a .proto file's messages and stubs. An application generates them in its build."""
    with tempfile.TemporaryDirectory() as out:
        flags = [f"-I{PROTO_DIR}", f"--python_out={out}", f"--grpc_python_out={out}"]
        if protoc.main(["protoc", *flags, f"ringkeep/v1/{name}.proto"]) != 0:
            sys.exit(f"cannot compile {name}.proto in {PROTO_DIR}")
        sys.path.insert(0, out)
        module = f"ringkeep.v1.{name}_pb2"
        return importlib.import_module(module), importlib.import_module(f"{module}_grpc")


def find_follower(address: str, key: bytes) -> str:
    """Returns the address of a node that does not lead `key`, which has no {hash tag}."""
    messages, stubs = generate("cluster")
    with grpc.insecure_channel(address) as channel:
        request = messages.DescribeRequest()
        cluster = stubs.ClusterStub(channel).Describe(request, timeout=TIMEOUT_S).map
    shard = binascii.crc_hqx(key, 0) % SLOTS * len(cluster.shards) // SLOTS
    for member in cluster.members:
        with grpc.insecure_channel(member.address) as channel:
            status = stubs.AdminStub(channel).Status(messages.StatusRequest(), timeout=TIMEOUT_S)
        leaders = [replica.leader_node_id for replica in status.replicas if replica.group == shard]
        if member.node_id not in leaders:
            return str(member.address)
    sys.exit("found no follower; start a cluster of several nodes with `ringkeep dev`")


def main(address: str) -> None:
    follower = find_follower(address, KEY)
    messages, stubs = generate("kv")
    with grpc.insecure_channel(follower) as channel:
        kv = stubs.KvStub(channel)
        put = kv.Put(messages.PutRequest(key=KEY, value=VALUE), timeout=TIMEOUT_S)
        record = kv.Get(messages.GetRequest(key=KEY), timeout=TIMEOUT_S).record
    if (record.value, record.version) != (VALUE, put.version):
        sys.exit(f"wrote version {put.version}, but read {record}")
    print(f"read {record.value!r} through {follower}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    try:
        main(sys.argv[1])
    except grpc.RpcError as error:
        sys.exit(f"{error.code().name}: {error.details()}")
