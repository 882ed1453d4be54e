// Reaching the cluster: choosing a node, keeping connections, and trying again.
//
// Batches and waits each have a connection to themselves, so a wait holds up no one. `ask` takes only
// commands that are safe to repeat. `execute` never repeats one that may have arrived.

import { setTimeout as sleep } from "node:timers/promises";
import { checkMs, checkNames } from "./checks.js";
import { OutcomeUnknown, Refused, Unavailable } from "./errors.js";
import { type Command, type Credentials, type Endpoint, errorOf, Link, LinkFailed, NoLink } from "./link.js";

export interface Settings extends Credentials {
  /** Of locks, filters and commands: `default` unless set. The cache's is derived from it. */
  namespace?: string;
  /** For how long a call is tried while the cluster is away: 10,000 unless set. */
  timeoutMs?: number;
}

/** Outlasts a failover. */
export const ATTEMPT_MS = 1500;
export const RETRY_PAUSE_MS = 50;
export const RENEWALS_PER_TTL = 4;
/** A node that is this late with its answer is taken for frozen. */
const SLACK_MS = 500;
/** A node answers any command within this, even without a quorum. */
const LONGEST_STALL_MS = 4000;
const MAX_IDLE_LINKS = 32;
const MAX_BATCH_COMMANDS = 1000;
const MAX_BATCH_BYTES = 4 << 20;

interface Batch {
  words: Command;
  count: number;
  bytes: number;
  replies: Promise<unknown>;
}

export const now = (): number => performance.now();

export const isPassing = (reply: unknown): boolean => reply instanceof Unavailable || reply instanceof OutcomeUnknown;

export const isOfLink = (reply: unknown): boolean => reply instanceof LinkFailed || reply instanceof NoLink;

const translated = (reply: unknown) => (reply instanceof Error ? errorOf(reply) : reply);

export function checked<T>(reply: unknown): T {
  if (reply instanceof Error) throw reply;
  return reply as T;
}

function parseEndpoint(text: string): Endpoint {
  const url = URL.canParse(`tcp://${text.trim()}`) ? new URL(`tcp://${text.trim()}`) : undefined;
  if (!url?.hostname || url.pathname || url.username || url.password) {
    // The text is not quoted, since a URL may hold a password.
    throw new TypeError("an endpoint is HOST:PORT; a user and a password are settings");
  }
  return { host: url.hostname.replace(/^\[|\]$/g, ""), port: Number(url.port || 7500) };
}

export class Cluster {
  readonly namespace: string;
  readonly timeoutMs: number;
  readonly onClose = new Set<() => unknown>();
  /** Until a node answers again, cache reads go straight to their loaders. */
  isAway = false;
  isClosed = false;
  readonly #endpoints: Endpoint[];
  readonly #credentials: Credentials;
  #preferred: number;
  /** These two are by node and namespace. */
  readonly #idle = new Map<string, Link[]>();
  readonly #shared = new Map<string, Link>();
  readonly #gathering = new Map<string, Batch>();

  constructor(endpoints: string | readonly string[], settings: Settings) {
    checkNames(settings, ["namespace", "timeoutMs", "user", "password", "tlsCa"]);
    const tlsCa = settings.tlsCa?.toString().replace(/^\ufeff/, "");
    if (settings.password && !tlsCa) throw new TypeError("a password is sent only over TLS, so give tlsCa too");
    if (tlsCa && !tlsCa.includes("-----BEGIN CERTIFICATE-----")) {
      throw new TypeError("tlsCa is the text of ca.pem, as readFileSync gives it");
    }
    this.#endpoints = (typeof endpoints === "string" ? endpoints.split(",") : endpoints).map(parseEndpoint);
    if (this.#endpoints.length === 0) throw new TypeError("give at least one endpoint, such as 127.0.0.1:7500");
    this.#credentials = { ...settings, tlsCa };
    this.#preferred = Math.floor(Math.random() * this.#endpoints.length);
    this.namespace = settings.namespace ?? "default";
    this.timeoutMs = checkMs("timeoutMs", settings.timeoutMs ?? 10_000);
  }

  /** The namespace of a cache or of sessions. */
  apartFor(purpose: string): string {
    return this.namespace === "default" ? purpose : `${this.namespace}.${purpose}`;
  }

  #turnFrom(node: number): void {
    if (this.#preferred === node) this.#preferred = (node + 1) % this.#endpoints.length;
  }

  /** One attempt. A reply may be one of our errors. */
  async #exchange(namespace: string, commands: Command[], timeoutMs: number, isShared = false): Promise<unknown[]> {
    if (this.isClosed) throw new Refused("the client is closed");
    const node = this.#preferred;
    const place = `${node} ${namespace}`;
    const idle = (this.#idle.get(place) ?? []).filter((link) => !link.hasEnded);
    this.#idle.set(place, idle);
    let link = isShared ? this.#shared.get(place) : idle.pop();
    if (!link || link.hasEnded) {
      const openingMs = Math.min(Math.max(timeoutMs, 1000), ATTEMPT_MS + SLACK_MS);
      link = new Link(this.#endpoints[node] as Endpoint, this.#credentials, namespace, openingMs);
      if (isShared) this.#shared.set(place, link);
    }
    try {
      await link.opened;
      const replies = (await link.exchange(commands, timeoutMs)).map(translated);
      // This node may be the one that is cut off.
      if (replies.some(isPassing)) this.#turnFrom(node);
      const others = this.#idle.get(place) ?? [];
      if (this.isClosed || (!isShared && others.length >= MAX_IDLE_LINKS)) link.close();
      else if (!isShared) others.push(link);
      return replies;
    } catch (error) {
      this.#turnFrom(node);
      throw error;
    }
  }

  /** One attempt. What all tasks ask in one turn of the event loop goes as one batch. */
  async attempt(namespace: string, command: Command, timeoutMs: number): Promise<unknown> {
    const name = `${timeoutMs} ${namespace}`;
    let batch = this.#gathering.get(name);
    if (!batch || batch.count === MAX_BATCH_COMMANDS || batch.bytes > MAX_BATCH_BYTES) {
      const words: Command = ["RK.BATCH", Math.ceil(timeoutMs)];
      const send = async () => {
        await new Promise((resolve) => process.nextTick(resolve));
        if (this.#gathering.get(name)?.words === words) this.#gathering.delete(name);
        const node = this.#preferred;
        const [reply] = await this.#exchange(namespace, [words], timeoutMs + SLACK_MS);
        const replies = checked<unknown[]>(reply).map(translated);
        if (replies.some(isPassing)) this.#turnFrom(node);
        return replies;
      };
      batch = { words, count: 0, bytes: 0, replies: send().catch((error) => error) };
      this.#gathering.set(name, batch);
    }
    const at = batch.count++;
    batch.words.push(command.length, ...command);
    for (const word of command) batch.bytes += typeof word === "number" ? 0 : word.length;
    const replies = await batch.replies;
    return Array.isArray(replies) ? replies[at] : replies;
  }

  /** Tries until the answer lasts, or the time is up and each node has had a turn. It may return an error. */
  async ask(namespace: string, command: Command, timeoutMs = this.timeoutMs): Promise<unknown> {
    const [deadline, attemptMs] = [now() + timeoutMs, Math.min(timeoutMs, ATTEMPT_MS)];
    let reply = await this.attempt(namespace, command, attemptMs);
    for (let untried = this.#endpoints.length - 1; isPassing(reply); untried--) {
      if (untried <= 0 || !isOfLink(reply)) {
        if (now() >= deadline) break;
        await this.#pause();
      }
      const answer = await this.attempt(namespace, command, attemptMs);
      // An earlier attempt may still take effect.
      const isOpen = answer instanceof Unavailable && reply instanceof OutcomeUnknown;
      reply = isOpen ? new (isOfLink(answer) ? LinkFailed : OutcomeUnknown)(answer.message) : answer;
    }
    return reply;
  }

  #pausing: Promise<void> | undefined;

  /** Those who pause together go on together, and so share a batch. */
  #pause(): Promise<void> {
    this.#pausing ??= sleep(RETRY_PAUSE_MS).then(() => {
      this.#pausing = undefined;
    });
    return this.#pausing;
  }

  async call<T>(namespace: string, command: Command): Promise<T> {
    return checked(await this.ask(namespace, command));
  }

  /** For a read that the node holds for up to half a second. `null` if the node is in trouble. */
  async poll<T>(namespace: string, command: Command): Promise<T | null> {
    try {
      return checked((await this.#exchange(namespace, [command], ATTEMPT_MS + SLACK_MS))[0]);
    } catch (error) {
      if (!isPassing(error)) throw error;
      await this.#pause();
      return null;
    }
  }

  /** For one command or transaction. Returns the last reply. It is repeated only if refused, or safe to. */
  async execute<T>(namespace: string, commands: Command[], isSafeToRepeat = false): Promise<T> {
    if (!commands.flat().every((word) => ["string", "number"].includes(typeof word) || Buffer.isBuffer(word))) {
      throw new TypeError("a command's words are strings, numbers or Buffers");
    }
    const deadline = now() + this.timeoutMs;
    for (;;) {
      try {
        const replies = await this.#exchange(namespace, commands, LONGEST_STALL_MS + SLACK_MS, true);
        return replies.map((reply) => checked<T>(reply)).at(-1) as T;
      } catch (error) {
        if (now() >= deadline || !(isSafeToRepeat ? isPassing(error) : error instanceof Unavailable)) throw error;
        await this.#pause();
      }
    }
  }

  async noteAway(): Promise<void> {
    if (this.isAway) return;
    this.isAway = true;
    while (this.isAway) {
      await sleep(4 * RETRY_PAUSE_MS, undefined, { ref: false });
      this.isAway = await this.#exchange(this.namespace, [["PING"]], SLACK_MS).then(() => false, isOfLink);
    }
  }

  async close(): Promise<void> {
    await Promise.all(Array.from(this.onClose, (end) => end()));
    this.isClosed = true;
    for (const link of [...this.#idle.values()].flat()) link.close();
    for (const link of this.#shared.values()) link.close();
  }
}
