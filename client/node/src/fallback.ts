// Spares the database when the cluster cannot coordinate loads.

import { AsyncLocalStorage } from "node:async_hooks";

const MAX_LOADS = 16;

/** Lets so many run at once, in the order that they came. */
export class Gate {
  #free: number;
  readonly #waiting = new Set<() => void>();

  constructor(readonly size: number) {
    this.#free = size;
  }

  get isIdle(): boolean {
    return this.#free === this.size;
  }

  /** An abort ends the wait, and not the work. */
  async run<T>(signal: AbortSignal, work: () => Promise<T>): Promise<T> {
    signal.throwIfAborted();
    if (this.#free > 0) this.#free--;
    else {
      await new Promise<void>((resolve, reject) => {
        this.#waiting.add(resolve);
        signal.addEventListener("abort", () => this.#waiting.delete(resolve) && reject(signal.reason));
      });
    }
    try {
      return await work();
    } finally {
      const [next] = this.#waiting;
      if (next && this.#waiting.delete(next)) next();
      else this.#free++;
    }
  }
}

/** The last load of a key that no ticket covered, for this process's other callers. */
export class Flight {
  readonly turn = new Gate(1);
  began = Number.NEGATIVE_INFINITY;
  codec: unknown;
  /** `null` for "not found". */
  data: Buffer | null = null;
}

export class Fallback {
  readonly flights = new Map<string, Flight>();
  readonly #room = new Gate(MAX_LOADS);
  readonly #admitted = new AsyncLocalStorage<true>();

  /** A loader may read through the cache itself, and must not wait for the room that it has. */
  get isAdmitted(): boolean {
    return this.#admitted.getStore() === true;
  }

  async capped<T>(signal: AbortSignal, load: () => Promise<T>): Promise<T> {
    if (this.isAdmitted) return load();
    try {
      return await this.#room.run(signal, () => this.#admitted.run(true, load));
    } finally {
      // While it is on, it slows every promise of the process.
      if (this.#room.isIdle) this.#admitted.disable();
    }
  }
}
