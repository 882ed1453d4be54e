// One connection to one node. It never reconnects, and never sends anything twice.

import { createClient, ErrorReply, RESP_TYPES } from "@redis/client";
import { LockLost, OutcomeUnknown, Refused, type RingkeepError, Unavailable } from "./errors.js";

export type Word = string | Buffer | number;
export type Command = Word[];

export interface Endpoint {
  host: string;
  port: number;
}

export interface Credentials {
  user?: string;
  password?: string;
  /** The text of the cluster's `ca.pem`. It turns TLS on. */
  tlsCa?: string | Buffer;
}

/** The connection ended, or fell silent, after the commands were sent. */
export class LinkFailed extends OutcomeUnknown {
  override name = "OutcomeUnknown";
}

/** Nothing was sent. */
export class NoLink extends Unavailable {
  override name = "Unavailable";
}

const AS_BUFFERS = { typeMapping: { [RESP_TYPES.BLOB_STRING]: Buffer }, timeout: 0 };

export function errorOf({ message }: Error): RingkeepError {
  const [code = ""] = message.split(" ", 1);
  const kinds = { CLUSTERDOWN: Unavailable, TRYAGAIN: Unavailable, UNKNOWN: OutcomeUnknown, LOCKLOST: LockLost };
  const kind = kinds[code as keyof typeof kinds];
  return kind ? new kind(message.slice(code.length + 1)) : new Refused(message);
}

export class Link {
  readonly #client;
  readonly #name: string;
  /** Rejects with `NoLink`, or with a refusal of the login. */
  readonly opened: Promise<unknown>;
  #hasEnded = false;

  constructor({ host, port }: Endpoint, { user, password, tlsCa }: Credentials, namespace: string, timeoutMs: number) {
    const plain = { host, port, reconnectStrategy: false as const };
    const socket = tlsCa ? { ...plain, tls: true as const, ca: tlsCa } : plain;
    this.#name = `${host}:${port}`;
    this.#client = createClient({ socket, username: user, password, RESP: 2, disableClientInfo: true });
    this.#client.on("error", () => this.close());
    // An idle connection does not keep the process running. While it is in use, a timer does.
    this.#client.unref();
    const open = this.#client.connect().then(() => this.#client.sendCommand(["RK.SELECT", namespace]));
    this.opened = this.#within(timeoutMs, open).catch((error) => {
      throw error instanceof ErrorReply ? errorOf(error) : new NoLink(`${this.#name}: ${error.message}`);
    });
  }

  get hasEnded(): boolean {
    return this.#hasEnded;
  }

  /** A reply may be an `ErrorReply`. The commands are queued together, so a transaction stays whole. */
  async exchange(commands: Command[], timeoutMs: number): Promise<unknown[]> {
    if (this.#hasEnded) throw new NoLink(`${this.#name}: the connection has ended`);
    const send = (command: Command) => {
      const words = command.map((word) => (typeof word === "number" ? String(word) : word));
      return this.#client.sendCommand(words, AS_BUFFERS).catch((error) => {
        if (error instanceof ErrorReply) return error;
        throw error;
      });
    };
    try {
      return await this.#within(timeoutMs, Promise.all(commands.map(send)));
    } catch (cause) {
      throw new LinkFailed(`${this.#name}: ${(cause as Error).message}`, { cause });
    }
  }

  async #within<T>(timeoutMs: number, work: Promise<T>): Promise<T> {
    let timer: NodeJS.Timeout | undefined;
    try {
      return await new Promise<T>((resolve, reject) => {
        // After this process was busy or paused, an answer that has come meanwhile is read first.
        timer = setTimeout(() => setImmediate(() => reject(new Error("it did not answer"))), timeoutMs);
        work.then(resolve, reject);
      });
    } catch (error) {
      this.close();
      throw error;
    } finally {
      clearTimeout(timer);
    }
  }

  close(): void {
    this.#hasEnded = true;
    if (this.#client.isOpen) this.#client.destroy();
  }
}
