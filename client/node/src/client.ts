import { Cache } from "./cache.js";
import { checkCommand, checkKey, checkMs } from "./checks.js";
import { Cluster, type Settings } from "./cluster.js";
import { Election } from "./election.js";
import { CommandFailed, Refused } from "./errors.js";
import { BloomFilter } from "./filter.js";
import type { Word } from "./link.js";
import { acquire, type Guard, holding, type LockOptions } from "./locks.js";
import { Namespace } from "./namespace.js";
import { Options, type ReadOptions } from "./options.js";

export interface CacheOptions extends ReadOptions {
  /** `cache` unless set; or `shop.cache`, if the client's is `shop`. */
  namespace?: string;
  bloomFilter?: BloomFilter;
  /** The cluster repeats each invalidation this much later, for loaders that read a lagging replica. */
  repeatAfterMs?: number;
}

/** Takes the Redis ports of any nodes, and fails unless one answers. */
export async function connect(
  endpoints: string | readonly string[] = "127.0.0.1:7500",
  settings?: Settings,
): Promise<Client> {
  const client = new Client(endpoints, settings);
  await client.cluster.execute(client.cluster.namespace, [["PING"]], true);
  return client;
}

export class Client {
  /** @internal */
  readonly cluster: Cluster;
  readonly #namespaces = new Map<string, Namespace>();

  /** It connects at its first use. */
  constructor(endpoints: string | readonly string[], settings: Settings = {}) {
    this.cluster = new Cluster(endpoints, settings);
  }

  cache(options?: CacheOptions): Cache {
    const { namespace: given, bloomFilter, repeatAfterMs = 0, ...rest } = options ?? {};
    const name = given ?? this.cluster.apartFor("cache");
    const namespace = this.#namespaces.get(name) ?? new Namespace(this.cluster, name);
    this.#namespaces.set(name, namespace);
    namespace.repeatAfterMs = Math.max(namespace.repeatAfterMs, checkMs("repeatAfterMs", repeatAfterMs));
    if (bloomFilter) {
      if (bloomFilter.cluster !== this.cluster)
        throw new TypeError("make the cache and its Bloom filter from one client");
      namespace.filters.set(bloomFilter.name, bloomFilter);
    }
    return new Cache(namespace, new Options(bloomFilter).with(options && rest));
  }

  /** Waits its turn, and runs `work` under the lock. If that was lost meanwhile, it fails with `LockLost`. */
  async withLock<T>(name: string, work: (guard: Guard) => T, options?: LockOptions): Promise<Awaited<T>> {
    return await holding(await this.lock(name, options), work);
  }

  /** The lock is renewed until its guard is released. It is not reentrant. */
  lock(name: string, options?: LockOptions): Promise<Guard> {
    return acquire(this.cluster, name, options);
  }

  /** Wraps a function, so that it runs under the lock that its arguments name. */
  locked<Args extends unknown[], T>(
    nameOf: (...args: Args) => string,
    work: (guard: Guard, ...args: Args) => T,
    options?: LockOptions,
  ): (...args: Args) => Promise<Awaited<T>> {
    return async (...args): Promise<Awaited<T>> =>
      await this.withLock(nameOf(...args), (guard) => work(guard, ...args), options);
  }

  election(name: string): Election {
    return new Election(this.cluster, checkKey(name));
  }

  bloomFilter(name: string): BloomFilter {
    return new BloomFilter(this.cluster, checkKey(name));
  }

  /** Runs a Redis command on keys, at most once. Strings come back as Buffers. */
  async execute<T = unknown>(...command: Word[]): Promise<T> {
    return this.cluster.execute<T>(this.cluster.namespace, [checkCommand(command)]).catch((error) => {
      const isOfScript = error.constructor === Refused && /^(EVAL|FCALL)/i.test(String(command[0]));
      throw isOfScript ? new CommandFailed(error.message) : error;
    });
  }

  /** Locks that are still held count as lost, and run out. */
  async close(): Promise<void> {
    await this.cluster.close();
  }
}
