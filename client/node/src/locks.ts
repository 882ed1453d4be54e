// Taking a lock, and keeping it.
//
// The lease comes first, and the claim names it. So a claim whose reply is lost can be repeated through any
// node, keeps its place in the queue, and ends with the lease. The lease counts as valid from when its renewal
// was sent, and once that time has passed it is lost for good.

import { hostname } from "node:os";
import { checkCommand, checkKey, checkMs, checkNames, warn } from "./checks.js";
import { ATTEMPT_MS, type Cluster, isPassing, now, RENEWALS_PER_TTL, RETRY_PAUSE_MS } from "./cluster.js";
import { CommandFailed, LockLost, NotAcquired, OutcomeUnknown, Unavailable } from "./errors.js";
import type { Command, Word } from "./link.js";

const LONGEST_POLL_MS = 500;

export interface LockOptions {
  /** How long others wait for a holder that dies: 10,000 unless set. */
  ttlMs?: number;
  /** After this long it fails with `NotAcquired`. With 0 it does not queue. No end unless set. */
  waitMs?: number;
  /** Ends the wait. */
  signal?: AbortSignal;
  /** Shared holders exclude only the others. */
  shared?: boolean;
  /** Makes it a semaphore with so many permits, of which `permits` are taken: 1 unless set. */
  size?: number;
  permits?: number;
  /** Shown to those who ask for the leader. */
  value?: string;
}

/** A lock that is held. Its methods may be destructured. */
export interface Guard {
  /** The fencing token, which is above that of every earlier grant of the lock. */
  readonly token: number;
  /** It is aborted, with `LockLost`, before anyone else is granted the lock, unless the event loop is blocked. */
  readonly signal: AbortSignal;
  /** It asks the clock, so it is right even after the event loop was blocked. Once false, it stays so. */
  isHeld(): boolean;
  /** Runs Redis commands as one transaction, or fails with `LockLost` and runs none. */
  fenced(...commands: Word[][]): Promise<unknown[]>;
  /** A fenced `SET`. */
  set(key: string, value: Word): Promise<void>;
  /** Fails with `LockLost` if the lock was not held to the end. */
  release(): Promise<void>;
}

/** It is renewed until it ends. */
class Lease {
  readonly control = new AbortController();
  #hasEnded = false;
  #isInUse = false;
  #revoking: Promise<void> | undefined;
  #renewal: NodeJS.Timeout | undefined;
  #expiry: NodeJS.Timeout | undefined;
  #validUntil = 0;

  constructor(
    readonly cluster: Cluster,
    readonly name: string,
    readonly ttlMs: number,
    readonly id: Buffer,
  ) {
    cluster.onClose.add(this.#close);
  }

  renewed(sentAt: number, validMs: number): void {
    this.#validUntil = sentAt + validMs;
    clearTimeout(this.#expiry);
    this.#expiry = setTimeout(this.lose, Math.max(0, this.#validUntil - now()));
    this.#renewAt(sentAt + this.ttlMs / RENEWALS_PER_TTL);
  }

  #renewAt(moment: number): void {
    const renew = async () => {
      const [sentAt, { cluster }] = [now(), this];
      const timeoutMs = Math.min(this.ttlMs / RENEWALS_PER_TTL, ATTEMPT_MS);
      const reply = await cluster.attempt(cluster.namespace, ["RK.RENEW", this.id], timeoutMs);
      if (!this.isHeld()) return;
      if (typeof reply === "number") this.renewed(sentAt, reply);
      else if (isPassing(reply)) this.#renewAt(now() + RETRY_PAUSE_MS);
      else this.lose();
    };
    this.#renewal = setTimeout(renew, Math.max(0, moment - now()));
  }

  isHeld(): boolean {
    if (now() >= this.#validUntil) this.lose();
    return !this.#hasEnded;
  }

  #end(): void {
    this.#hasEnded = true;
    clearTimeout(this.#renewal);
    clearTimeout(this.#expiry);
  }

  /** The lock is left to run out, since its holder may not have stopped yet. */
  readonly lose = (): void => {
    if (this.#hasEnded) return;
    this.#end();
    this.cluster.onClose.delete(this.#close);
    this.control.abort(new LockLost(`the lock ${JSON.stringify(this.name)} was lost while it was in use`));
  };

  readonly #close = () => this.#revoking ?? (this.#isInUse ? this.lose() : this.revoke());

  revoke(): Promise<void> {
    this.#revoking ??= this.#sendRevoke();
    return this.#revoking;
  }

  async #sendRevoke(): Promise<void> {
    this.isHeld();
    this.#end();
    const reply = await this.cluster.ask(this.cluster.namespace, ["RK.REVOKE", this.id]);
    this.cluster.onClose.delete(this.#close);
    if (reply instanceof Error && !(reply instanceof LockLost)) {
      warn(`the lock ${JSON.stringify(this.name)} is left to run out: ${reply}`);
    }
  }

  guard(token: number): Guard {
    const { cluster, name, control } = this;
    this.#isInUse = true;
    const fenced = async (...commands: Command[]) => {
      const all = [["MULTI"], ["RK.FENCE", name, token], ...commands.map(checkCommand), ["EXEC"]];
      const replies = (await cluster.execute<unknown[]>(cluster.namespace, all)).slice(1);
      const at = replies.findIndex((reply) => reply instanceof Error);
      if (at >= 0)
        throw new CommandFailed(`command ${at} failed, and the others ran: ${(replies[at] as Error).message}`);
      return replies;
    };
    return {
      token,
      signal: control.signal,
      isHeld: () => this.isHeld(),
      fenced,
      set: async (key, value) => void (await fenced(["SET", key, value])),
      release: () => this.revoke().then(() => control.signal.throwIfAborted()),
    };
  }
}

/** `null` if the wait has run out. */
async function claim(lease: Lease, terms: Command, deadline: number, signal?: AbortSignal): Promise<number | null> {
  const { cluster, name, id } = lease;
  let token = await cluster.call<number | null>(cluster.namespace, ["RK.CLAIM", name, id, ...terms]);
  while (lease.isHeld()) {
    signal?.throwIfAborted();
    const leftMs = Math.ceil(deadline - now());
    if (token || leftMs <= 0) return token;
    token = await cluster.poll(cluster.namespace, ["RK.GRANTED", id, Math.min(leftMs, LONGEST_POLL_MS)]);
  }
  throw new LockLost("the lease has ended");
}

export async function acquire(cluster: Cluster, name: string, options: LockOptions = {}): Promise<Guard> {
  checkNames(options, ["ttlMs", "waitMs", "signal", "shared", "size", "permits", "value"]);
  const { waitMs = Number.POSITIVE_INFINITY, signal, shared, size, permits = 1, value } = options;
  const ttlMs = checkMs("ttlMs", options.ttlMs ?? 10_000);
  const deadline = now() + checkMs("waitMs", waitMs, Number.POSITIVE_INFINITY);
  const terms: Command = waitMs > 0 ? ["QUEUE"] : [];
  if (shared) terms.push("SHARED");
  if (size !== undefined) terms.push("SIZE", Number(size), "PERMITS", Number(permits));
  if (value !== undefined) terms.push("VALUE", checkKey(value));
  const grant = ["RK.LEASE", checkKey(name), ttlMs, "LABEL", `${hostname()}:${process.pid}`];
  do {
    let lease: Lease | undefined;
    try {
      signal?.throwIfAborted();
      const sentAt = now();
      const [id, validMs] = await cluster.call<[Buffer, number]>(cluster.namespace, grant);
      lease = new Lease(cluster, name, ttlMs, id);
      lease.renewed(sentAt, validMs);
      const token = await claim(lease, terms, deadline, signal);
      if (token) return lease.guard(token);
      await lease.revoke();
    } catch (error) {
      void lease?.revoke();
      if (error instanceof OutcomeUnknown) throw new Unavailable(`the lock could not be taken: ${error.message}`);
      // If an outage has outlasted the lease, it queues again.
      if (!(error instanceof LockLost) || error === signal?.reason) throw error;
    }
  } while (now() < deadline);
  throw new NotAcquired(`the lock ${JSON.stringify(name)} was not free within ${waitMs} ms`);
}

export async function holding<T>(guard: Guard, work: (guard: Guard) => T): Promise<Awaited<T>> {
  let result: Awaited<T>;
  try {
    result = await work(guard);
  } catch (error) {
    await guard.release().catch(() => {});
    // Node's own calls wrap the reason of an abort.
    throw guard.signal.aborted && (error as Error)?.cause === guard.signal.reason ? guard.signal.reason : error;
  }
  await guard.release();
  return result;
}
