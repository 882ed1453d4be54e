// What a client's caches in one namespace share, since each one's writes concern all readers.

import { checkKey, checkKeys, warn } from "./checks.js";
import { type Cluster, checked, RENEWALS_PER_TTL } from "./cluster.js";
import { NotInvalidated, OutcomeUnknown, Unavailable } from "./errors.js";
import { Fallback } from "./fallback.js";
import type { BloomFilter } from "./filter.js";
import type { Command } from "./link.js";

const HOLD_TTL_MS = 10_000;

/** Tickets or holds, by key. */
export type Ids = Map<string, number>;

export class Namespace {
  readonly filters = new Map<string, BloomFilter>();
  readonly fallback = new Fallback();
  /** Those who wait for one key share a connection. */
  readonly waits = new Map<string, Promise<number | null>>();
  readonly #updates = new Set<Ids>();
  repeatAfterMs = 0;
  suspectUntil = Number.NEGATIVE_INFINITY;

  constructor(
    readonly cluster: Cluster,
    readonly name: string,
  ) {}

  isHeldHere(key: string): boolean {
    return [...this.#updates].some((holds) => holds.has(key));
  }

  askAll(commands: Command[], timeoutMs?: number): Promise<unknown[]> {
    return Promise.all(commands.map((command) => this.cluster.ask(this.name, command, timeoutMs)));
  }

  /** Returns what stops it. */
  keepExtending(ids: Ids, ttlMs: number): () => void {
    const intervalMs = ttlMs / RENEWALS_PER_TTL;
    const extend = () =>
      this.askAll(
        Array.from(ids, (pair) => ["RK.EXTEND", ...pair, ttlMs]),
        intervalMs,
      );
    const timer = setInterval(extend, intervalMs).unref();
    return () => clearInterval(timer);
  }

  async #addToFilters(keys: string[]): Promise<void> {
    await Promise.all(Array.from(this.filters.values(), (filter) => filter.add(keys)));
  }

  async invalidate(...target: string[]): Promise<void> {
    await this.cluster.call(this.name, ["RK.INVALIDATE", ...target.map(checkKey), "REPEAT", this.repeatAfterMs]);
  }

  async invalidateKeys(given: Iterable<string>): Promise<void> {
    const keys = checkKeys("keys", given);
    await Promise.all([...keys.map((key) => this.invalidate("KEY", key)), this.#addToFilters(keys)]);
  }

  /** While a key is held it is not cached. If its writer dies, the hold's end invalidates it. */
  async update<T>(
    given: Iterable<string>,
    write: () => T,
    tagWords: Command = [],
    entry: Command = [],
  ): Promise<Awaited<T>> {
    const keys = checkKeys("keys", given);
    const replies = await this.askAll(
      keys.map((key) => ["RK.HOLD", key, HOLD_TTL_MS, ...tagWords, "REPEAT", this.repeatAfterMs]),
    );
    const holds: Ids = new Map();
    for (const [at, hold] of replies.entries()) if (typeof hold === "number") holds.set(keys[at] as string, hold);
    const stopExtending = this.keepExtending(holds, HOLD_TTL_MS);
    this.#updates.add(holds);
    const release = async (laterMs: number, fill: Command) => {
      const words = ["REPEAT", this.repeatAfterMs + laterMs, ...(fill.length > 0 ? ["FILL", ...fill] : [])];
      const released = await this.askAll(Array.from(holds, (pair) => ["RK.RELEASE", ...pair, ...words]));
      stopExtending();
      this.#updates.delete(holds);
      released.forEach(checked);
    };
    // A write that fails may commit all the same, so its keys are invalidated once more later.
    const fail = () => release(HOLD_TTL_MS, []).catch((error) => warn(`keys stay held for their TTL: ${error}`));
    try {
      replies.forEach(checked);
      await this.#addToFilters(keys);
    } catch (cause) {
      void fail();
      throw cause instanceof OutcomeUnknown ? new Unavailable(`the keys could not be held: ${cause.message}`) : cause;
    }
    let result: Awaited<T>;
    try {
      result = await write();
    } catch (error) {
      await fail();
      throw error;
    }
    // Filters get the keys again, in case one was rebuilt during a long write.
    await Promise.all([release(0, entry), this.#addToFilters(keys)]).catch((cause) => {
      throw new NotInvalidated(result, cause);
    });
    return result;
  }
}
