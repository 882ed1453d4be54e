import { checkKey } from "./checks.js";
import type { Namespace } from "./namespace.js";
import type { Options, ReadOptions } from "./options.js";
import { Read } from "./read.js";

type Awaitable<T> = T | PromiseLike<T>;
/** "Not found" is `null`, whichever the loader gave. */
type Loaded<T> = NonNullable<T> | (null extends T ? null : undefined extends T ? null : never);

/** Values in front of a database, shared by every process that uses the cluster. */
export class Cache {
  readonly #namespace: Namespace;
  readonly #options: Options;

  constructor(namespace: Namespace, options: Options) {
    this.#namespace = namespace;
    this.#options = options;
  }

  get namespace(): string {
    return this.#namespace.name;
  }

  /** A cache that differs in these. Tags add up. */
  withOptions(options: ReadOptions): Cache {
    return new Cache(this.#namespace, this.#options.with(options));
  }

  /** On a miss, one caller in the cluster runs its loader. `null` or `undefined` means "not found". */
  async getOrLoad<T>(
    key: string,
    loader: (signal: AbortSignal) => Awaitable<T>,
    options?: ReadOptions,
  ): Promise<Loaded<T>> {
    const load = async (_: string[], signal: AbortSignal) => new Map([[key, await loader(signal)]]);
    return (await new Read(this.#namespace, this.#options.with(options), load).one(checkKey(key))) as Loaded<T>;
  }

  /** The loader gets the ids that are missing, and returns the rows that it finds. So does this. */
  async getOrLoadMany<Id, T>(
    ids: Iterable<Id>,
    keyOf: (id: Id) => string,
    loader: (ids: Id[], signal: AbortSignal) => Awaitable<Iterable<readonly [Id, T]>>,
    options?: ReadOptions,
  ): Promise<Map<Id, NonNullable<T>>> {
    const pairs = Array.from(ids, (id) => [checkKey(keyOf(id)), id] as const);
    const byKey = new Map(pairs);
    const load = async (keys: string[], signal: AbortSignal) => {
      const rows = await loader(
        keys.map((key) => byKey.get(key) as Id),
        signal,
      );
      return new Map(Array.from(rows, ([id, row]) => [keyOf(id), row]));
    };
    const found = await new Read(this.#namespace, this.#options.with(options), load).run([...byKey.keys()]);
    return new Map(pairs.filter(([key]) => found.has(key)).map(([key, id]) => [id, found.get(key) as NonNullable<T>]));
  }

  /** Wraps a function, so that what it returns is cached under the key of its arguments. */
  cached<Args extends unknown[], T>(
    keyOf: (...args: Args) => string,
    loader: (...args: Args) => Awaitable<T>,
    options?: ReadOptions,
  ): (...args: Args) => Promise<Loaded<T>> {
    const cache = this.withOptions(options ?? {});
    return async (...args) => cache.getOrLoad(keyOf(...args), () => loader(...args));
  }

  /** `write` must commit the change of the keys' rows. It is not run if the cluster is away. */
  update<T>(keys: Iterable<string>, write: () => T): Promise<Awaited<T>> {
    return this.#namespace.update(keys, write);
  }

  /** For a value with no row behind it. One from a database may be stale by now. */
  async set(key: string, value: unknown, options?: ReadOptions): Promise<void> {
    const own = this.#options.with(options);
    await this.#namespace.update([key], () => {}, own.tagWords, own.entryWords(key, value));
  }

  /** Call it after the commit. After an error, calling again is harmless. */
  invalidate(keys: string | Iterable<string>): Promise<void> {
    return this.#namespace.invalidateKeys(typeof keys === "string" ? [keys] : keys);
  }

  invalidateTag(tag: string): Promise<void> {
    return this.#namespace.invalidate("TAG", tag);
  }

  invalidatePrefix(prefix: string): Promise<void> {
    return this.#namespace.invalidate("PREFIX", prefix);
  }

  invalidateAll(): Promise<void> {
    return this.#namespace.invalidate("ALL");
  }
}
