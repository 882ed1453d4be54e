import { setTimeout as sleep } from "node:timers/promises";
import { checkKey } from "./checks.js";
import type { Cluster } from "./cluster.js";

const MAX_ITEMS = 1000;

type Items = Iterable<string> | AsyncIterable<string>;

export interface RebuildOptions {
  capacity: number;
  /** 0.01 unless set. */
  errorRate?: number;
  /** The longest time from an add to the commit of its row: 10,000 unless set. */
  longestWriteMs?: number;
}

/** A Bloom filter that the cluster keeps. Until it is first built, it says that every item may be present. */
export class BloomFilter {
  constructor(
    /** @internal */
    readonly cluster: Cluster,
    readonly name: string,
  ) {}

  #call<T>(action: string, ...words: (string | number | Buffer)[]): Promise<T> {
    return this.cluster.call(this.cluster.namespace, ["RK.FILTER", action, this.name, ...words]);
  }

  async #add(build: Buffer | number, items: Items): Promise<void> {
    if (typeof items === "string") throw new TypeError("items is an array, and not one string");
    const page: string[] = [];
    for await (const item of items) {
      if (page.push(checkKey(item)) === MAX_ITEMS) await this.#call("ADD", build, ...page.splice(0));
    }
    if (page.length > 0) await this.#call("ADD", build, ...page);
  }

  /** It calls `listItems` once the rows of all earlier adds must have been committed. */
  async rebuild(listItems: () => Items | Promise<Items>, options: RebuildOptions): Promise<void> {
    const { capacity, errorRate = 0.01, longestWriteMs = 10_000 } = options;
    const [build, quietMs] = await this.#call<[Buffer, number]>("START", Number(capacity), Number(errorRate));
    await sleep(Math.max(0, longestWriteMs - quietMs));
    await this.#add(build, await listItems());
    await this.cluster.execute(this.cluster.namespace, [["RK.FILTER", "FINISH", this.name, build]]);
  }

  /** Call it before their rows are committed. */
  add(items: Items): Promise<void> {
    return this.#add(0, items);
  }

  async mayContain(item: string): Promise<boolean> {
    return (await this.#call("TEST", checkKey(item))) === 1;
  }
}
