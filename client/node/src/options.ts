// The settings in which a cache's reads may differ, and what they make of a value.

import { checkKeys, checkMs, checkNames, warn } from "./checks.js";
import { type Codec, json } from "./codecs.js";
import type { BloomFilter } from "./filter.js";
import type { Command } from "./link.js";

export const TICKET_TTL_MS = 3000;
const MAX_VALUE_BYTES = 8 << 20;
const MAX_TTL_MS = 100 * 365 * 86_400_000;
const MAX_TIMER_MS = 2 ** 31 - 1;

/** `docs/node.md` has the defaults. */
export interface ReadOptions {
  ttlMs?: number;
  notFoundTtlMs?: number;
  jitter?: number;
  tags?: readonly string[];
  staleWhileRevalidateMs?: number;
  refreshAheadMs?: number;
  timeoutMs?: number;
  codec?: Codec;
}

const DEFAULTS: Required<ReadOptions> = {
  ttlMs: 300_000,
  notFoundTtlMs: 10_000,
  jitter: 0.1,
  tags: [],
  staleWhileRevalidateMs: 0,
  refreshAheadMs: 0,
  timeoutMs: 30_000,
  codec: json,
};
const NAMES = Object.keys(DEFAULTS);

export class Options {
  readonly tagWords: Command;
  /** What follows the key in `RK.GET`. */
  readonly getWords: Command;

  constructor(
    readonly filter?: BloomFilter,
    readonly values = DEFAULTS,
  ) {
    const { ttlMs, jitter, tags, staleWhileRevalidateMs, refreshAheadMs } = values;
    const staleMs = checkMs("staleWhileRevalidateMs", staleWhileRevalidateMs, MAX_TTL_MS);
    const aheadMs = Math.min(checkMs("refreshAheadMs", refreshAheadMs), Math.floor(ttlMs / 2));
    checkMs("notFoundTtlMs", values.notFoundTtlMs);
    checkMs("timeoutMs", values.timeoutMs, MAX_TIMER_MS);
    if (checkMs("ttlMs", ttlMs, MAX_TTL_MS - staleMs) === 0) throw new RangeError("ttlMs must be at least 1");
    if (!(jitter >= 0 && jitter <= 1)) throw new RangeError("jitter is a share from 0 to 1, such as 0.1");
    this.tagWords = tags.flatMap((tag) => ["TAG", tag]);
    this.getWords = [TICKET_TTL_MS, ...this.tagWords];
    if (staleMs) this.getWords.push("STALE", staleMs);
    if (aheadMs) this.getWords.push("AHEAD", aheadMs);
    if (filter) this.getWords.push("FILTER", filter.cluster.namespace, filter.name);
  }

  /** Tags add up. */
  with(changes?: ReadOptions): Options {
    if (!changes) return this;
    checkNames(changes, NAMES);
    const values = { ...this.values };
    for (const [name, value] of Object.entries(changes))
      if (value !== undefined) Object.assign(values, { [name]: value });
    values.tags = changes.tags ? [...new Set([...this.values.tags, ...checkKeys("tags", changes.tags)])] : values.tags;
    return new Options(this.filter, values);
  }

  /** `undefined` for what cannot be stored. */
  encode(key: string, value: unknown): Buffer | undefined {
    try {
      const data = Buffer.from(this.values.codec.encode(value));
      if (data.length > MAX_VALUE_BYTES) throw new RangeError("it is past the limit of 8 MiB");
      return data;
    } catch (error) {
      warn(`the value of ${JSON.stringify(key)} is not cached: ${error}`);
      return undefined;
    }
  }

  /** What follows the ticket in `RK.FILL`. Nothing, if the value is not to be stored. */
  entryWords(key: string, value: unknown): Command {
    const { ttlMs, notFoundTtlMs, jitter, staleWhileRevalidateMs } = this.values;
    const jittered = (ms: number) => Math.max(1, Math.ceil(ms * (1 - jitter * Math.random())));
    if (value === null || value === undefined) return notFoundTtlMs ? [jittered(Math.min(notFoundTtlMs, ttlMs))] : [];
    const data = this.encode(key, value);
    return data ? [jittered(ttlMs), data, "STALE", Math.ceil(staleWhileRevalidateMs)] : [];
  }
}
