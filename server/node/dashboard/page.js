// Asks the node for an overview of the cluster, again and again, and shows it.

import { chart, element, mark, ring, table } from "./draw.js";

const POLL_MS = 1500;
const KEPT_POINTS = 120;
const COLOURS = ["#2f6fde", "#e08a00", "#16a07a", "#c8459b", "#7b5cd6", "#d1493a", "#1b9cc4", "#86962b"];
/** @type {Record<string, string>} */
const SYMBOLS = { leader: "★", follower: "●", down: "×", missing: "×" };

/** @type {Overview | undefined} */
let previous;
/** @type {{ rate: number, p99: number }[]} */
const history = [];

/** @param {string} id */
const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));
/** @param {string} id @param {(Node | string)[]} content */
const fill = (id, ...content) => byId(id).replaceChildren(...content);

/** @param {number} value */
const count = (value) => Math.round(value).toLocaleString("en");

/** @param {number} bytes */
function size(bytes) {
  const unit = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), 4);
  return `${(bytes / 1024 ** unit).toFixed(unit ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][unit]}`;
}

/** @param {number} us */
function duration(us) {
  if (us < 1e3) return `${count(us)} µs`;
  return us < 1e6 ? `${+(us / 1e3).toFixed(1)} ms` : `${count(us / 1e6)} s`;
}

/** @param {Overview} now @param {string | null} address */
function colourOf(now, address) {
  const index = now.report.nodes.findIndex((node) => node.address === address);
  return index < 0 ? "grey" : COLOURS[index % COLOURS.length];
}

/** @param {Overview} now @param {Group} group */
const nameOf = (now, group) => (group === now.report.meta ? "meta" : String(group.group));

/** Counts start over with a node, so one that fell counts as no calls.
 * @param {Overview} now @param {string} address */
function rateOf(now, address) {
  const calls = now.activity.calls_by_node[address] - (previous?.activity.calls_by_node[address] ?? NaN);
  return previous && calls > 0 ? (calls * 1000) / (now.at_ms - previous.at_ms) : 0;
}

/** -1 if there were no calls. @param {number[]} buckets */
function bucketOfP99(buckets) {
  let left = buckets.reduce((sum, calls) => sum + calls, 0) * 0.99;
  return buckets.findIndex((calls) => {
    left -= calls;
    return calls > 0 && left <= 0;
  });
}

/** @param {Overview} now */
function showTraffic(now) {
  if (previous) {
    const { buckets, bucket_bounds_us: bounds } = now.activity;
    const before = previous.activity.buckets;
    const recent = buckets.map((calls, i) => Math.max(calls - (before[i] ?? calls), 0));
    const bucket = bucketOfP99(recent);
    const addresses = Object.keys(now.activity.calls_by_node);
    const rate = addresses.reduce((sum, address) => sum + rateOf(now, address), 0);
    history.push({ rate, p99: bounds[Math.min(bucket, bounds.length - 1)] ?? 0 });
    history.splice(0, history.length - KEPT_POINTS);
    fill("rate", count(rate));
    const sign = bucket < bounds.length ? "≤" : ">";
    fill("latency", bucket < 0 ? "–" : `${sign} ${duration(history[history.length - 1].p99)}`);
  }
  const rates = history.map((point) => point.rate);
  const latencies = history.map((point) => point.p99);
  fill("rate-chart", chart(rates, count));
  fill("latency-chart", chart(latencies, duration));

  const hot = now.activity.hot_keys.map((key) => [key.namespace, key.key, count(key.calls_per_second)]);
  fill("hot-keys", table(["Namespace", "Key", "Calls a second"], hot, "No key stands out."));
  const slow = now.activity.slow_operations.map((call) => [
    new Date(call.ended_at_us / 1000).toLocaleString(),
    call.operation,
    String(call.shard),
    call.key,
    duration(call.took_us),
  ]);
  fill("slow", table(["When", "Operation", "Shard", "Key", "Took"], slow, "None since the nodes started."));
}

/** @param {Overview} now */
function showNodes(now) {
  const rows = now.report.nodes.map((node) => [
    element("span", "", mark("●", colourOf(now, node.address), ""), node.address),
    node.membership === "active" ? node.state : `${node.state}, ${node.membership}`,
    node.zone || "–",
    node.version ?? "–",
    count(node.replicas),
    count(node.leaders ?? 0),
    size(node.bytes ?? 0),
    count(rateOf(now, node.address)),
  ]);
  const header = ["Address", "State", "Zone", "Release", "Replicas", "Leads", "Data", "Calls a second"];
  fill("nodes", table(header, rows, ""));

  const colours = now.ring.addresses.map((address) => colourOf(now, address));
  const dots = now.report.shards.map((shard, i) => ({
    at: now.ring.shards[i],
    colour: colourOf(now, shard.leader_address),
    title: `Shard ${shard.group}, led by ${shard.leader_address ?? "no one"}`,
  }));
  fill(
    "ring",
    ring(
      now.ring.nodes.map((node) => colours[node]),
      dots,
    ),
  );
}

/** @param {Overview} now */
function showShards(now) {
  const groups = [...now.report.shards, now.report.meta];
  const tiles = groups.map((group) => {
    const marks = group.replicas.map(({ address, state }) =>
      mark(SYMBOLS[state] ?? "○", colourOf(now, address), `${address}: ${state}`),
    );
    const lag = Math.max(...group.replicas.map((replica) => replica.lag ?? 0));
    const facts = element("div", "hint", `${count(group.keys)} keys, lag ${count(lag)}`);
    return element("div", `shard ${group.health}`, element("b", "", nameOf(now, group)), ...marks, facts);
  });
  fill("shards", ...tiles);

  const moves = groups
    .filter((group) => now.report.moving.includes(group.group))
    .map((group) => {
      /** @param {(replica: Replica) => boolean} test */
      const list = (test) =>
        group.replicas
          .filter(test)
          .map((replica) => replica.address)
          .join(", ");
      return [
        nameOf(now, group),
        list((replica) => replica.leaving) || "–",
        list((replica) => !replica.leaving),
        list((replica) => replica.state === "joining") || "–",
        count(group.keys),
      ];
    });
  byId("moves-section").hidden = moves.length === 0;
  fill("moves", table(["Shard", "Leaves", "Moves to", "Still copying to", "Keys"], moves, ""));
}

/** @param {Overview} now */
function showContents(now) {
  const { error, namespaces = [], locks = [], more_locks: more } = now.contents;
  const rows = namespaces.map(({ name, policy, keys, bytes, max_bytes: budget }) => {
    const { hits, misses } = Object.hasOwn(now.activity.reads, name)
      ? now.activity.reads[name]
      : { hits: 0, misses: 0 };
    const ratio = hits + misses ? `${((100 * hits) / (hits + misses)).toFixed(1)}%` : "–";
    return [name, policy, count(keys), size(bytes), budget ? size(budget) : "–", ratio];
  });
  fill("namespaces", table(["Name", "Policy", "Keys", "Size", "Budget", "Hit ratio"], rows, error ?? ""));
  const held = locks.map((lock) => [
    lock.namespace,
    lock.name,
    lock.holders > 1 ? `${lock.holder} and ${lock.holders - 1} more` : lock.holder,
    duration(lock.age_ms * 1000),
    count(lock.waiters),
  ]);
  const header = ["Namespace", "Name", "Holder", "Held for", "Waiters"];
  const rest = more ? [element("p", "hint", "There may be more; `ringkeep locks` lists all.")] : [];
  fill("locks", table(header, held, error ?? "No lock is held."), ...rest);
}

/** @param {Overview} now */
function showFollowers(now) {
  const rows = now.followers.map((follower) => [
    follower.name,
    follower.lag_ms ? duration(follower.lag_ms * 1000) : "none",
    count(follower.rows),
    count(follower.gaps),
    follower.problem || "following",
    follower.last_gap,
  ]);
  byId("followers-section").hidden = rows.length === 0;
  fill("followers", table(["Name", "Lag", "Rows", "Gaps", "State", "Last gap"], rows, ""));
}

/** @param {string} health @param {string[]} notes */
function showVerdict(health, notes) {
  fill("health", health);
  byId("health").className = `badge ${health}`;
  fill("notes", ...notes.map((note) => element("li", "", note)));
  document.body.classList.toggle("stale", health === "unknown");
}

/** @param {Overview} now */
function show(now) {
  const { cluster_id: id, health, problems, warnings, next_steps: steps, shards, replicas, keys } = now.report;
  showVerdict(health, [...problems, ...warnings, ...steps]);
  fill("summary", `Cluster ${id}: ${shards.length} shards × ${replicas}, ${count(keys)} keys. ${now.margin}`);
  for (const part of [showTraffic, showNodes, showShards, showFollowers, showContents]) part(now);
  previous = now;
}

async function poll() {
  try {
    // An address with a password in it is refused as a base, so it is left out.
    const url = new URL("dashboard/overview.json", location.origin + location.pathname);
    const response = await fetch(url, { signal: AbortSignal.timeout(10_000) });
    if (!response.ok) throw new Error(await response.text());
    /** @type {Overview} */
    const now = await response.json();
    if (now.at_ms !== previous?.at_ms) show(now);
  } catch (error) {
    showVerdict("unknown", [`This node gives no overview: ${error instanceof Error ? error.message : error}`]);
  }
  setTimeout(poll, POLL_MS);
}

poll();
