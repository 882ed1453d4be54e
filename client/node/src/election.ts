import { type Cluster, isPassing } from "./cluster.js";
import { acquire, type Guard, holding, type LockOptions } from "./locks.js";

export interface Leader {
  value: string;
  token: number;
}

/** One leader at a time, in the order of their campaigns. */
export class Election {
  readonly #cluster: Cluster;

  constructor(
    cluster: Cluster,
    readonly name: string,
  ) {
    this.#cluster = cluster;
  }

  /** Waits to lead, publishes `value`, and resigns when `lead` ends. */
  async campaign<T>(
    value: string,
    lead: (guard: Guard) => T,
    options?: Pick<LockOptions, "ttlMs" | "waitMs" | "signal">,
  ): Promise<Awaited<T>> {
    return await holding(await acquire(this.#cluster, this.name, { ...options, value }), lead);
  }

  async leader(): Promise<Leader | null> {
    const info = await this.#cluster.call<[unknown, unknown[][]] | null>(this.#cluster.namespace, [
      "RK.LOCKINFO",
      this.name,
    ]);
    const holder = info?.[1][0];
    const field = (name: string) => holder?.[holder.findIndex((word, at) => at % 2 === 0 && String(word) === name) + 1];
    return holder && !field("broken") ? { value: String(field("value")), token: Number(field("token")) } : null;
  }

  /** The leader now, and after each change. A brief one may be skipped. */
  async *observe(signal?: AbortSignal): AsyncGenerator<Leader | null, void> {
    let last = await this.leader();
    yield last;
    while (!signal?.aborted) {
      await this.#cluster.poll(this.#cluster.namespace, ["RK.LOCKINFO", this.name, "WHILE", last?.token ?? 0]);
      const leader: Leader | null = await this.leader().catch((error) =>
        isPassing(error) ? last : Promise.reject(error),
      );
      if (leader?.token !== last?.token) yield leader;
      last = leader;
    }
  }
}
