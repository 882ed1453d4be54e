"""Puts and gets a key with a generated client, through a node that does not lead the key.

Usage: put_get.py HOST:PORT

Any node takes any call. The search for a follower is only here to show that.
"""

import binascii
import sys

import grpc

from generated import TIMEOUT_S, load

SLOTS = 16_384
KEY = b"greeting"
VALUE = b"hello from Python"


def find_follower(address: str, key: bytes) -> str:
    """Returns the address of a node that does not lead `key`, which has no {hash tag}."""
    messages, stubs = load("cluster")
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
    messages, stubs = load("kv")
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
