// Asks the node for an overview of the cluster, again and again, and shows it. What the overview
// does not tell is shown as unknown, and once overviews stop, the page claims nothing of the present.

import { element, hint, keyed, mark, name, ring, table } from "./draw.js";
import { atLeast, count, counted, duration, orUnknown, size, UNKNOWN } from "./format.js";
import { byId, fill } from "./patch.js";
import { rateOf, showTraffic } from "./traffic.js";

const POLL_MS = 1500;
/** A node takes up to 2 s over an overview when others are silent. */
const STALE_AFTER_MS = 4000;
const FETCH_TIMEOUT_MS = 10_000;
const AGE_CHECK_MS = 500;
/** The classes `colour-0` and up in style.css. */
const COLOURS = 8;
/** @type {Record<string, string>} */
const SYMBOLS = { leader: "★", follower: "●", down: "×", missing: "×" };

/** The latest overview, and the one before it. @type {Overview | undefined} */
let latest;
/** @type {Overview | undefined} */
let previous;
/** By the wall clock, which unlike the page's own goes on while the machine sleeps. */
let answeredAt = Date.now();
/** Why the last request failed, if it did. */
let failure = "";
/** As last read. @type {string[]} */
let followerNames = [];

/** @param {Overview} now @param {string | null} address */
function colourOf(now, address) {
  const index = now.report.nodes.findIndex((node) => node.address === address);
  return index < 0 ? "colour-none" : `colour-${index % COLOURS}`;
}

/** @param {Overview} now @param {Group} group */
const nameOf = (now, group) => (group === now.report.meta ? "meta" : String(group.group));

/** A replica that does not vote yet may have only some of the keys. @param {Group} group */
const keysOf = (group) => (group.replicas.some((replica) => replica.voter) ? group.keys : undefined);

/** @param {Overview} now */
function describeSize(now) {
  const { shards, replicas } = now.report;
  const known = shards.flatMap((shard) => keysOf(shard) ?? []);
  const sum = known.reduce((all, keys) => all + keys, 0);
  const keys = counted(sum, "key");
  const total =
    known.length === shards.length ? keys : `key total unknown (${keys} on ${counted(known.length, "shard")})`;
  return `${counted(shards.length, "shard")} × ${replicas}, ${total}.`;
}

/** @param {Overview} now @param {boolean} isStale */
function showNodes(now, isStale) {
  const rows = now.report.nodes.map((node) => {
    const state = node.membership === "active" ? node.state : `${node.state}, ${node.membership}`;
    return {
      key: node.node_id,
      cells: [
        element("span", "", mark("●", colourOf(now, node.address), ""), name(node.address)),
        isStale ? `was ${state}` : state,
        name(node.zone || "–"),
        node.version ?? UNKNOWN,
        count(node.replicas),
        orUnknown(node.leaders, count),
        orUnknown(node.bytes, size),
        node.disk ? `${node.disk.percent_full}%` : UNKNOWN,
        orUnknown(isStale ? undefined : rateOf(now, previous, node), count),
      ],
    };
  });
  const header = ["Address", "State", "Zone", "Release", "Replicas", "Leads", "Data", "Disk full", "Calls a second"];
  fill("nodes", table(header, rows, ""));
}

/** @param {Overview} now */
function showRing(now) {
  const colours = now.ring.addresses.map((address) => colourOf(now, address));
  const band = now.ring.nodes.map((node) => colours[node]);
  const dots = now.report.shards.map((shard, i) => ({
    at: now.ring.shards[i],
    colour: colourOf(now, shard.leader_address),
    title: `Shard ${shard.group}, led by ${shard.leader_address ?? "no one"}`,
  }));
  fill("ring", ring(band, dots));
}

/** @param {Overview} now */
function showShards(now) {
  const groups = [...now.report.shards, now.report.meta];
  const tiles = groups.map((group) => {
    const marks = group.replicas.map(({ address, state }) =>
      mark(SYMBOLS[state] ?? "○", colourOf(now, address), `${address}: ${state}`),
    );
    const keys = keysOf(group);
    // Lag is measured from the leader.
    const lag = Math.max(...group.replicas.map((replica) => replica.lag ?? 0));
    const facts = [
      ...(group === now.report.meta ? [] : [keys === undefined ? "keys unknown" : counted(keys, "key")]),
      group.leader_address === null ? "no leader" : `lag ${count(lag)}`,
    ];
    const title = element("b", "", nameOf(now, group));
    return element("div", `shard ${group.health}`, title, ...marks, element("div", "hint", facts.join(", ")));
  });
  fill("shards", ...tiles);

  const moves = groups
    .filter((group) => now.report.moving.includes(group.group))
    .map((group) => {
      /** @param {(replica: Replica) => boolean} test */
      const list = (test) => {
        const addresses = group.replicas.filter(test).map((replica) => replica.address);
        return name(addresses.join(", ") || "–");
      };
      const cells = [
        nameOf(now, group),
        list((replica) => replica.leaving),
        list((replica) => !replica.leaving),
        list((replica) => replica.state === "joining"),
        orUnknown(keysOf(group), count),
      ];
      return { key: group.group, cells };
    });
  byId("moves-section").hidden = moves.length === 0;
  fill("moves", table(["Shard", "Leaves", "Moves to", "Still copying to", "Keys"], moves, ""));
}

/** @param {Overview} now */
function showNamespaces(now) {
  const { namespaces, is_usage_whole: isWhole } = now.contents;
  const rows = namespaces.map((namespace) => {
    const { hits, misses } = Object.hasOwn(now.activity.reads, namespace.name)
      ? now.activity.reads[namespace.name]
      : { hits: 0, misses: 0 };
    const cells = [
      name(namespace.name),
      namespace.policy,
      atLeast(namespace.keys, isWhole, count),
      atLeast(namespace.bytes, isWhole, size),
      namespace.max_bytes ? size(namespace.max_bytes) : "–",
      hits + misses ? `${((100 * hits) / (hits + misses)).toFixed(1)}%` : "–",
    ];
    return { key: namespace.name, cells };
  });
  fill(
    "namespaces",
    hint(isWhole ? "" : "Some shards do not answer, so keys and whole namespaces may be missing here."),
    table(["Name", "Policy", "Keys", "Size", "Budget", "Hit ratio"], rows, ""),
  );
}

/** @param {Overview} now */
function showLocks(now) {
  const { locks, more_locks: more, searched_in_turns: inTurns, silent_shards: silent } = now.contents;
  const rows = locks.map((lock) => {
    const others = lock.holders > 1 ? ` and ${lock.holders - 1} more` : "";
    const holder = lock.holder || "a client with no label";
    const cells = [
      name(lock.namespace),
      name(lock.name),
      name(lock.holders === 0 ? `no one: broken, and taken from ${holder}` : holder + others),
      lock.holders === 0 ? "–" : duration(lock.age_ms * 1000),
      count(lock.waiters),
    ];
    return { key: [lock.namespace, lock.name], cells };
  });
  const limits = [
    silent > 0 ? `The locks on ${counted(silent, "shard")} are unknown.` : "",
    more ? "There are more; “ringkeep locks -n NAMESPACE” lists all." : "",
    inTurns ? "The namespaces are searched in turns, so a new lock can take a while to show." : "",
  ].filter(Boolean);
  const header = ["Namespace", "Name", "Holder", "Held for", "Waiters"];
  fill("locks", hint(limits.join(" ")), table(header, rows, limits.length > 0 ? "" : "No lock is held."));
}

/** @param {Overview} now */
function showFollowers({ followers }) {
  followerNames = followers?.map((follower) => follower.name) ?? followerNames;
  const rows = followerNames.map((key, i) => {
    const follower = followers?.[i];
    if (!follower) return { key, cells: [name(key), ...Array(5).fill(UNKNOWN)] };
    const cells = [
      name(key),
      follower.lag_ms ? duration(follower.lag_ms * 1000) : "none",
      count(follower.rows),
      count(follower.gaps),
      name(follower.problem || "following"),
      name(follower.last_gap),
    ];
    return { key, cells };
  });
  byId("followers-section").hidden = rows.length === 0;
  fill("followers", table(["Name", "Lag", "Rows", "Gaps", "State", "Last gap"], rows, ""));
}

/** @param {string} health @param {string} margin @param {Element[]} notes */
function showVerdict(health, margin, notes) {
  fill("health", health);
  byId("health").className = `badge ${health}`;
  fill("margin", margin);
  fill("notes", ...notes);
  document.body.classList.toggle("stale", health === UNKNOWN);
}

/** @param {Overview} now */
function show(now) {
  const { cluster_id: id, health, problems, warnings, next_steps: steps } = now.report;
  const notes = [...problems, ...warnings, ...steps].map((note) => keyed(note, element("li", "", note)));
  // A node that is cut off from the others takes them for down.
  const view = health === "healthy" ? "" : `As seen from ${now.served_by}.`;
  showVerdict(health, health === "unavailable" ? view : `${now.margin} ${view}`, notes);
  fill("cluster", `Cluster ${id}:`);
  fill("size", describeSize(now));
  showTraffic(now, previous);
  showNodes(now, false);
  for (const part of [showRing, showShards, showFollowers, showNamespaces, showLocks]) part(now);
}

/** Runs on a timer of its own, since a request to a paused node hangs rather than fails. */
function checkAge() {
  const ageMs = Date.now() - answeredAt;
  if (!failure && ageMs < STALE_AFTER_MS) return;
  const node = latest ? `The node that serves this page, ${latest.served_by},` : "The node that serves this page";
  const notes = [element("li", "", `${node} ${failure || "does not answer"}.`)];
  if (latest) {
    const age = duration(Math.max(ageMs, 1000) * 1000);
    notes.push(element("li", "", `The figures below are ${age} old. The cluster's health is unknown.`));
    const others = latest.report.nodes.map((node) => node.address).filter((one) => one !== latest?.served_by);
    const command = element("code", "", `ringkeep cluster status --endpoints ${others.join(",")}`);
    if (others.length > 0) notes.push(element("li", "", "Open another node's dashboard, or run ", command));
    showNodes(latest, true);
    for (const id of ["rate", "latency"]) fill(id, UNKNOWN);
  }
  showVerdict(UNKNOWN, "", notes);
}

/** @returns {Promise<Overview | string>} An overview, or why there is none. */
async function ask() {
  try {
    // An address with a password in it is refused as a base, so it is left out.
    const url = new URL("dashboard/overview.json", location.origin + location.pathname);
    const response = await fetch(url, { signal: AbortSignal.timeout(FETCH_TIMEOUT_MS) });
    return response.ok ? await response.json() : `gives no overview: ${(await response.text()).trim()}`;
  } catch {
    return "does not answer";
  }
}

async function poll() {
  const pause = new Promise((resolve) => setTimeout(resolve, POLL_MS));
  try {
    const answer = await ask();
    if (typeof answer === "string") {
      failure = answer;
      checkAge();
    } else {
      // The node keeps an overview for a moment, and may give it twice.
      if (answer.at_ms !== latest?.at_ms) [previous, latest] = [latest, answer];
      show(answer);
      // After the drawing, so that the page goes stale if that fails.
      failure = "";
      answeredAt = Date.now();
    }
  } finally {
    pause.then(poll);
  }
}

setInterval(checkAge, AGE_CHECK_MS);
poll();
