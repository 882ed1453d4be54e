"""Prints the servers' CPU microseconds for a Redis call, by stage, from perf's samples.

The last column has each thread's share of the first node's time, from the busiest down.

Start a cluster on this machine first, with a release build. Needs perf and valkey-benchmark.

    python benches/stages.py PORT PID,PID,PID [ROW...]
"""

import collections
import os
import subprocess
import sys
import tempfile
from pathlib import Path

# Each row's arguments, and how many calls take some seconds.
ROWS = {
    "set-1": ("-c 1 -t set", 8_000),
    "get-1": ("-c 1 -t get", 30_000),
    "set": ("-t set", 80_000),
    "get": ("-t get", 200_000),
    "set-pipelined": ("-P 16 -t set", 200_000),
    "get-pipelined": ("-P 16 -t get", 1_000_000),
    "incr": ("-t incr", 80_000),
    "lpush": ("-t lpush", 80_000),
    "lpop": ("-t lpop", 70_000),
    "lrange": ("LRANGE mylist 0 99", 60_000),
    "sadd": ("-t sadd", 80_000),
    "spop": ("-t spop", 40_000),
    "hset": ("-t hset", 80_000),
    "mset": ("-t mset", 15_000),
    "zadd": ("-t zadd", 60_000),
    "zpopmin": ("-t zpopmin", 40_000),
    "xadd": ("-t xadd", 50_000),
}
STAGES = ("sockets", "log", "port", "routing", "raft", "command", "apply", "engine", "other")
# The first that a symbol has. What has none is mostly allocating, copying, hashing and the runtime.
BY_SYMBOL = (
    ("ringkeep_resp", "port"),
    ("ringkeep_commands", "command"),
    ("lua", "command"),
    ("ringkeep_routing", "routing"),
    ("ringkeep_proto", "routing"),
    ("prost", "routing"),
    ("ringkeep_node::server", "routing"),
    ("ringkeep_shard", "apply"),
    ("ringkeep_storage", "apply"),
    ("core::apply", "apply"),
    ("ringkeep_node", "raft"),
    ("raft", "raft"),
)


def stage_of(thread: str, symbol: str, is_kernel: bool) -> str:
    if thread == "log":
        return "log"
    if thread == "engine" or thread.startswith("fjall") or "lsm_tree" in symbol:
        return "engine"
    if is_kernel:
        return "apply" if thread == "shard" else "sockets"
    return next((stage for part, stage in BY_SYMBOL if part in symbol), "other")


def cpu_seconds(pids: str) -> float:
    stats = (Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1] for pid in pids.split(","))
    ticks = sum(int(field) for stat in stats for field in stat.split()[11:13])
    return ticks / os.sysconf("SC_CLK_TCK")


def measure(port: str, pids: str, arguments: str, calls: int) -> tuple[dict[str, float], str]:
    """Returns each stage's microseconds, and the threads' shares."""
    load = f"valkey-benchmark -p {port} -r 100000 -d 100 -q -n {calls} {arguments}".split()
    with tempfile.TemporaryDirectory() as scratch:
        before = cpu_seconds(pids)
        record = ["perf", "record", "-q", "-F", "499", "-o", f"{scratch}/samples", "-p", pids]
        subprocess.run([*record, "--", *load], check=True, capture_output=True)
        total_us = (cpu_seconds(pids) - before) * 1e6 / calls
        script = ["perf", "script", "-i", f"{scratch}/samples", "-F", "comm,pid,tid,ip,sym"]
        samples = subprocess.run(script, check=True, capture_output=True, text=True).stdout
    counts: collections.Counter[str] = collections.Counter()
    threads: collections.Counter[tuple[str, str]] = collections.Counter()
    for thread, ids, address, *symbol in map(str.split, samples.splitlines()):
        counts[stage_of(thread, " ".join(symbol), address.startswith("ffff"))] += 1
        threads[thread, ids] += ids.split("/")[0] == pids.split(",")[0]
    shares = ((name, count / threads.total()) for (name, _), count in threads.most_common())
    shown = ", ".join(f"{name} {share:.0%}" for name, share in shares if share >= 0.01)
    return {stage: total_us * counts[stage] / counts.total() for stage in STAGES}, shown


def main(port: str, pids: str, *rows: str) -> None:
    fill = f"valkey-benchmark -p {port} -r 100000 -d 100 -q -n 400000 -P 16 -t set"
    subprocess.run(fill.split(), check=True, capture_output=True)
    print("| Load | All |", " | ".join(stage.capitalize() for stage in STAGES), "| Threads |")
    print("|---|" + "--:|" * (len(STAGES) + 1) + "---|")
    for row in rows or ROWS:
        stages, threads = measure(port, pids, *ROWS[row])
        times = stages.values()
        cells = " | ".join(f"{us:.1f}" if us < 10 else f"{us:.0f}" for us in (sum(times), *times))
        print(f"| {row} | {cells} | {threads} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
