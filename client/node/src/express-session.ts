// A store for express-session in which no request in flight undoes a logout.
//
// A session is a hash of its fields as JSON. A save writes only the fields that its request has changed, and
// never brings back a session that has gone since the request loaded it.

import session from "express-session";
import { checkMs, checkNames } from "./checks.js";
import type { Client } from "./client.js";
import type { Command } from "./link.js";

export interface StoreOptions {
  /** `sessions` unless set; or `shop.sessions`, if the client's is `shop`. */
  namespace?: string;
  /** Of a session whose cookie has no expiry: a day unless set. */
  ttlMs?: number;
}

type Fields = Map<string, string>;
type Done<T = void> = (error?: unknown, result?: T) => void;

/** It outlasts a first save that is still on its way. */
const ENDED_FOR_MS = 300_000;
/**
 * An ended session is a string, so that no field's name is special. Each change is a name, a value or "" to delete it,
 * and whether the field had a value when it was loaded. One that has lost that since stays so, as a user's does.
 */
const SAVE = `
local key, kind = KEYS[1], redis.call('type', KEYS[1]).ok
if kind ~= 'hash' and (kind ~= 'none' or ARGV[1] == 'old') then return 0 end
if ARGV[1] == 'new' then redis.call('del', key) end
for at = 3, #ARGV, 3 do
  if ARGV[at + 1] == '' then
    redis.call('hdel', key, ARGV[at])
  elseif ARGV[at + 2] == 'false' or (redis.call('hget', key, ARGV[at]) or 'null') ~= 'null' then
    redis.call('hset', key, ARGV[at], ARGV[at + 1])
  end
end
return redis.call('pexpire', key, ARGV[2])`;
const LOAD = "return redis.call('type', KEYS[1]).ok == 'hash' and redis.call('hgetall', KEYS[1])";

const keyOf = (id: string) => `express:${id}`;

function fieldsOf(data: object): Fields {
  const all = Object.entries(data).map(([name, value]) => [name, JSON.stringify(value)] as const);
  return new Map(all.filter(([, text]) => text !== undefined));
}

function settle<T>(work: () => Promise<T>, done: Done<T> = () => {}): void {
  // Outside the promise, so that what the callback throws is not taken for the store's error.
  work().then(
    (result) => process.nextTick(done, null, result),
    (error) => process.nextTick(done, error),
  );
}

export class RingkeepStore extends session.Store {
  readonly #run: <T>(command: Command) => Promise<T>;
  readonly #ttlMs: number;
  /** What each request's session held when it was last loaded or saved. */
  readonly #stored = new WeakMap<object, Fields>();

  constructor({ cluster }: Client, options: StoreOptions = {}) {
    super();
    checkNames(options, ["namespace", "ttlMs"]);
    const namespace = options.namespace ?? cluster.apartFor("sessions");
    this.#run = (command) => cluster.execute(namespace, [command], true);
    this.#ttlMs = checkMs("ttlMs", options.ttlMs ?? 86_400_000);
  }

  override createSession(...args: Parameters<session.Store["createSession"]>): session.Session & session.SessionData {
    const loaded = super.createSession(...args);
    this.#stored.set(loaded, fieldsOf(loaded));
    return loaded;
  }

  /** If the cluster is away it fails, and never passes for "logged out". */
  override get(id: string, done: Done<session.SessionData | null>): void {
    settle(async () => {
      const words = await this.#run<Buffer[] | null>(["EVAL_RO", LOAD, 1, keyOf(id)]);
      const pairs = words?.flatMap((name, at) => (at % 2 ? [] : [[String(name), JSON.parse(String(words[at + 1]))]]));
      if (!pairs) return null;
      const data: session.SessionData = Object.fromEntries(pairs);
      this.#stored.set(data, fieldsOf(data));
      return data;
    }, done);
  }

  override set(id: string, data: session.SessionData, done?: Done): void {
    settle(async () => {
      const [old, fields] = [this.#stored.get(data), fieldsOf(data)];
      const names = new Set([...(old?.keys() ?? []), ...fields.keys()]);
      const changed = [...names].filter((name) => fields.get(name) !== old?.get(name));
      await this.#save(
        id,
        data,
        old !== undefined,
        changed.flatMap((name) => [name, fields.get(name) ?? "", String((old?.get(name) ?? "null") !== "null")]),
      );
      this.#stored.set(data, fields);
    }, done);
  }

  override touch(id: string, data: session.SessionData, done?: Done): void {
    settle(() => this.#save(id, data, true, ["cookie", JSON.stringify(data.cookie), "false"]), done);
  }

  override destroy(id: string, done?: Done): void {
    settle(async () => void (await this.#run(["SET", keyOf(id), "", "PX", ENDED_FOR_MS])), done);
  }

  async #save(id: string, { cookie }: session.SessionData, isOld: boolean, changes: string[]): Promise<void> {
    const ttlMs = cookie?.expires ? new Date(cookie.expires).getTime() - Date.now() : this.#ttlMs;
    await this.#run(["EVAL", SAVE, 1, keyOf(id), isOld ? "old" : "new", ttlMs, ...changes]);
  }
}
