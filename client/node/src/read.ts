// Reading through the cache.
//
// On a miss, one caller in the whole cluster gets the key's ticket and runs its loader. Any change of the
// key voids the ticket, so an older value is never stored. A caller takes only what the cluster holds after
// its call began, or a load that began after that, since an update may have returned in between. It never
// waits for others while it has tickets, so two cannot wait for each other.

import { warn } from "./checks.js";
import { ATTEMPT_MS, isOfLink, isPassing, now } from "./cluster.js";
import { TimedOut } from "./errors.js";
import { Flight } from "./fallback.js";
import type { Command } from "./link.js";
import type { Ids, Namespace } from "./namespace.js";
import { type Options, TICKET_TTL_MS } from "./options.js";

/** After so many of others' loads have left it nothing, a caller loads for itself. */
const MAX_FRUITLESS_LOADS = 3;
const SUSPECT_FOR_MS = 3000;
/** While one shard is unreachable, the others get this much less time to show that they are not. */
const SUSPICION = 8;

type Rows = Map<string, unknown>;
export type Loader = (keys: string[], signal: AbortSignal) => Promise<Rows>;
type Verdict =
  ["HIT", Buffer] | ["LOAD", number] | ["REFRESH", [number, Buffer]] | ["ABSENT" | "BUSY" | "BYPASS" | "AWAY"];

const timedOut = () => new TimedOut("a load took too long; make the loader faster, or raise the cache's timeoutMs");

/** One call. `found` leaves out the keys that have no row. */
export class Read {
  readonly #began = now();
  readonly #found: Rows = new Map();
  #unreadable: string[] = [];

  constructor(
    readonly namespace: Namespace,
    readonly options: Options,
    readonly loader: Loader,
  ) {}

  get #leftMs(): number {
    return this.#began + this.options.values.timeoutMs - now();
  }

  /** A hit goes no further than this. */
  async one(key: string): Promise<unknown> {
    const verdict = await this.#look(key);
    if (!(Array.isArray(verdict) && verdict[0] === "HIT")) await this.run([key], [verdict]);
    else if (!this.#take(key, verdict[1])) await this.run([key]);
    return this.#found.get(key) ?? null;
  }

  async run(all: string[], first?: (Verdict | Error)[]): Promise<Rows> {
    let fruitless: Map<string, number> | undefined;
    for (let keys = all; keys.length > 0; ) {
      const verdicts = (keys === all && first) || (await Promise.all(keys.map((key) => this.#look(key))));
      const [again, busy, unstored]: [string[], string[], string[]] = [[], [], []];
      let [tickets, isOutage]: [Ids | undefined, boolean] = [undefined, false];
      for (const [at, verdict] of verdicts.entries()) {
        const key = keys[at] as string;
        if (verdict instanceof Error) continue;
        if (verdict[0] === "HIT") {
          if (!this.#take(key, verdict[1])) again.push(key);
        } else if (verdict[0] === "LOAD" || verdict[0] === "REFRESH") {
          tickets ??= new Map();
          tickets.set(key, verdict[0] === "LOAD" ? verdict[1] : verdict[1][0]);
          if (verdict[0] === "REFRESH") this.#take(key, verdict[1][1]);
        } else if (verdict[0] === "BUSY" && (fruitless?.get(key) ?? 0) < MAX_FRUITLESS_LOADS) busy.push(key);
        else if (verdict[0] !== "ABSENT") unstored.push(key);
        isOutage ||= verdict[0] === "AWAY";
      }
      const refusal = verdicts.find((verdict) => verdict instanceof Error);
      if (refusal) {
        this.#giveUp(tickets ?? new Map());
        throw refusal;
      }
      if (tickets || unstored.length > 1) await this.#loadAndFill(tickets ?? new Map(), unstored, isOutage);
      else if (unstored[0] !== undefined) await this.#loadShared(unstored[0], isOutage);
      if (busy[0] !== undefined && again.length === 0) {
        // Another's load may replace what is unreadable.
        this.#unreadable = [];
        fruitless ??= new Map();
        fruitless.set(busy[0], (fruitless.get(busy[0]) ?? 0) + Number(await this.#wait(busy[0])));
      }
      keys = again.concat(busy);
    }
    return this.#found;
  }

  async #look(key: string): Promise<Verdict | Error> {
    const { namespace } = this;
    if (namespace.cluster.isAway) return ["AWAY"];
    const isSuspect = this.#began < namespace.suspectUntil;
    const get = ["RK.GET", key, ...this.options.getWords];
    if (this.#unreadable.includes(key)) get.push("REPLACE");
    const reply = await namespace.cluster.ask(namespace.name, get, ATTEMPT_MS / (isSuspect ? SUSPICION : 1));
    if (!isPassing(reply)) return reply as Verdict | Error;
    if (now() >= namespace.suspectUntil) warn(`cache reads go to their loaders until the cluster answers: ${reply}`);
    namespace.suspectUntil = now() + SUSPECT_FOR_MS;
    if (isOfLink(reply)) void namespace.cluster.noteAway();
    return ["AWAY"];
  }

  #take(key: string, data: Buffer): boolean {
    try {
      this.#found.set(key, this.options.values.codec.decode(data));
    } catch (error) {
      warn(`the value of ${JSON.stringify(key)} is unreadable (${(error as Error).name}), so it is a miss`);
      this.#unreadable.push(key);
    }
    return this.#found.has(key);
  }

  /** Returns whether the load has ended, and not the connection. */
  async #wait(key: string): Promise<boolean> {
    const { cluster, name, waits } = this.namespace;
    while (this.#leftMs > 0) {
      if (!waits.has(key))
        waits.set(
          key,
          cluster.poll<number>(name, ["RK.AWAIT", key]).finally(() => waits.delete(key)),
        );
      const ended = await waits.get(key);
      if (ended !== 0) return ended === 1;
    }
    throw timedOut();
  }

  /** Rejects at the deadline, and aborts the signal. */
  async #inTime<T>(work: (signal: AbortSignal) => Promise<T>): Promise<T> {
    const control = new AbortController();
    const timer = setTimeout(() => control.abort(timedOut()), Math.max(0, this.#leftMs));
    try {
      return await new Promise<T>((resolve, reject) => {
        control.signal.addEventListener("abort", () => reject(control.signal.reason));
        work(control.signal).then(resolve, reject);
      });
    } finally {
      clearTimeout(timer);
    }
  }

  async #load(keys: string[], isOutage: boolean): Promise<void> {
    const load = () => this.#inTime((signal) => this.loader(keys, signal));
    const rows = await (isOutage ? this.#inTime((signal) => this.namespace.fallback.capped(signal, load)) : load());
    for (const key of keys) {
      const row = rows.get(key);
      if (row === null || row === undefined) this.#found.delete(key);
      else this.#found.set(key, row);
    }
  }

  async #loadShared(key: string, isOutage: boolean): Promise<void> {
    const { namespace, options } = this;
    const { flights, isAdmitted } = namespace.fallback;
    // The writer of a held key may read what it has not committed, which no one else must see.
    if (isAdmitted || namespace.isHeldHere(key)) return this.#load([key], isOutage);
    const flight = flights.get(key) ?? new Flight();
    flights.set(key, flight);
    const takeTurn = async () => {
      const isUsable = flight.began > this.#began && flight.codec === options.values.codec;
      if (isUsable && (flight.data === null || this.#take(key, flight.data))) return;
      const began = now();
      await this.#load([key], isOutage);
      const data = this.#found.has(key) ? options.encode(key, this.#found.get(key)) : null;
      if (data !== undefined) Object.assign(flight, { began, data, codec: options.values.codec });
    };
    const leave = () => flight.turn.isIdle && flights.get(key) === flight && flights.delete(key);
    await this.#inTime((signal) => flight.turn.run(signal, takeTurn).finally(leave));
  }

  async #loadAndFill(tickets: Ids, others: string[], isOutage: boolean): Promise<void> {
    const keys = [...tickets.keys(), ...others];
    const old = new Set([...this.#unreadable, ...keys.filter((key) => this.#found.has(key))]);
    const stopExtending = this.namespace.keepExtending(tickets, TICKET_TTL_MS);
    const fill = ([key, ticket]: [string, number]): Command => {
      const entry = this.options.entryWords(key, this.#found.get(key));
      // Readers must not go on getting an older value than one that was loaded.
      return entry.length === 0 && old.has(key) ? ["RK.INVALIDATE", "KEY", key] : ["RK.FILL", key, ticket, ...entry];
    };
    try {
      await this.#load(keys, isOutage);
      const replies = await this.namespace.askAll(Array.from(tickets, fill), ATTEMPT_MS);
      const failure = replies.find((reply) => reply instanceof Error);
      if (failure) warn(`a loaded value may not be cached: ${failure}`);
    } catch (error) {
      this.#giveUp(tickets);
      if (!keys.every((key) => this.#found.has(key))) throw error;
      warn(`a refresh failed, so the old value is served: ${error}`);
    } finally {
      stopExtending();
    }
  }

  /** A waiter then loads at once. */
  #giveUp(tickets: Ids): void {
    void this.namespace.askAll(
      Array.from(tickets, (pair) => ["RK.FILL", ...pair]),
      ATTEMPT_MS,
    );
  }
}
