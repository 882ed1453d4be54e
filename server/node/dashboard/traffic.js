// Rates, latency, hot keys and slow operations. Nodes count from their own start, so a rate is the
// difference between two overviews.

import { chart, element, name, table } from "./draw.js";
import { atLeast, count, duration, UNKNOWN } from "./format.js";
import { fill } from "./patch.js";

const KEPT_POINTS = 120;

/** @type {{ at_ms: number, rate?: number, p99?: number }[]} */
const history = [];

/** Unknown unless the node answered both times, and did not restart in between.
 * @param {Overview} now @param {Overview | undefined} previous @param {Member} node */
export function rateOf(now, previous, node) {
  const before = previous?.report.nodes.find((old) => old.node_id === node.node_id);
  if (!previous || before?.uptime_ms === undefined || node.uptime_ms === undefined) return undefined;
  const elapsedMs = node.uptime_ms - before.uptime_ms;
  const calls = now.activity.calls_by_node[node.address] - previous.activity.calls_by_node[node.address];
  const hasRestarted = node.uptime_ms < now.at_ms - previous.at_ms;
  return elapsedMs > 0 && calls >= 0 && !hasRestarted ? (calls * 1000) / elapsedMs : undefined;
}

/** -1 if there were no calls. @param {number[]} buckets */
function bucketOfP99(buckets) {
  let left = buckets.reduce((sum, calls) => sum + calls, 0) * 0.99;
  return buckets.findIndex((calls) => {
    left -= calls;
    return calls > 0 && left <= 0;
  });
}

/** The buckets are sums over the nodes that answered, so they compare only if those are the same.
 * @param {Overview} now @param {Overview | undefined} previous @param {number} ratedNodes
 * @returns {{ text: string, us?: number }} */
function p99Of(now, previous, ratedNodes) {
  const isSame = (/** @type {Overview} */ one) => Object.keys(one.activity.calls_by_node).length === ratedNodes;
  if (!previous || ratedNodes === 0 || !isSame(now) || !isSame(previous)) return { text: UNKNOWN };
  const { buckets, bucket_bounds_us: bounds } = now.activity;
  const bucket = bucketOfP99(buckets.map((calls, i) => calls - previous.activity.buckets[i]));
  if (bucket < 0) return { text: "–" };
  const us = bounds[Math.min(bucket, bounds.length - 1)];
  return { text: `${bucket < bounds.length ? "≤" : ">"} ${duration(us)}`, us };
}

/** @param {Overview} now @param {Overview | undefined} previous */
export function showTraffic(now, previous) {
  const rates = now.report.nodes.flatMap((node) => rateOf(now, previous, node) ?? []);
  const rate = rates.reduce((sum, one) => sum + one, 0);
  const p99 = p99Of(now, previous, rates.length);
  if (history.at(-1)?.at_ms === now.at_ms) history.pop();
  history.push({ at_ms: now.at_ms, rate: rates.length > 0 ? rate : undefined, p99: p99.us });
  history.splice(0, history.length - KEPT_POINTS);
  fill("rate", atLeast(rate, rates.length === now.report.nodes.length, count));
  fill("latency", p99.text);
  const pastRates = history.map((point) => point.rate);
  const pastLatencies = history.map((point) => point.p99);
  fill("rate-chart", chart(pastRates, count));
  fill("latency-chart", chart(pastLatencies, duration));

  const where = now.report.nodes.every((node) => node.state === "up") ? "" : " on the nodes that answer";
  const hot = now.activity.hot_keys.map(({ namespace, key, calls_per_second: calls }) => ({
    key: [namespace, key],
    cells: [name(namespace), name(key), count(calls)],
  }));
  fill("hot-keys", table(["Namespace", "Key", "Calls a second"], hot, `No key stands out${where}.`));
  const slow = now.activity.slow_operations.map((call) => ({
    key: call,
    cells: [
      element("span", "words", new Date(call.ended_at_us / 1000).toLocaleString()),
      call.operation,
      String(call.shard),
      name(call.namespace),
      name(call.key),
      duration(call.took_us),
    ],
  }));
  const header = ["When", "Operation", "Shard", "Namespace", "Key", "Took"];
  fill("slow", table(header, slow, `No call has been slow${where}.`));
  const commands = Object.entries(now.activity.redis_commands)
    .sort(([, a], [, b]) => b.calls - a.calls)
    .map(([command, { calls, total_us: us, errors }]) => ({
      key: command,
      cells: [command.toUpperCase(), count(calls), calls > 0 ? duration(Math.round(us / calls)) : "–", count(errors)],
    }));
  fill("redis-commands", table(["Command", "Calls", "Mean time", "Errors"], commands, `None has been sent${where}.`));
}
