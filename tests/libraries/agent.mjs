// Carries out a scenario's steps with the Node library, as agent.py does with Python's.
import { readFileSync, renameSync, writeFileSync } from "node:fs";
import { createInterface } from "node:readline";
import { setTimeout as sleep } from "node:timers/promises";
import { connect, NotInvalidated, RingkeepError, raw, Unavailable } from "../../client/node/dist/index.js";

const SECONDS = /ttl|wait|timeout|stale|ahead|repeat/;
const gates = new Set();
let rk;
let cache;

const say = (message) => console.log(JSON.stringify(message));
const monotonic = () => Number(process.hrtime.bigint()) / 1e9;

/** From Python's names and units. */
function converted(options) {
  const convert = ([name, value]) => {
    const camel = name.replace(/_(.)/g, (_, letter) => letter.toUpperCase());
    if (SECONDS.test(name)) return [`${camel}Ms`, value * 1000];
    return [camel, name === "codec" ? raw : name === "tls_ca" ? readFileSync(value) : value];
  };
  return Object.fromEntries(Object.entries(options).map(convert));
}

async function passGate(gate, news) {
  if (!gate) return;
  say({ at: gate, ...news });
  while (!gates.has(gate)) await sleep(5);
}

class RuntimeError extends Error {
  name = "RuntimeError";
}

const steps = {
  async connect({ endpoints, options }) {
    rk = await connect(endpoints, converted(options));
    cache = rk.cache();
  },
  async cache({ options, items }) {
    const bloomFilter = items && rk.bloomFilter("rows");
    await bloomFilter?.rebuild(() => items, { capacity: 1000, errorRate: 1e-6, longestWriteMs: 0 });
    cache = rk.cache({ ...converted(options), bloomFilter });
  },
  open: ({ gate }) => void gates.add(gate),
  async read({ keys, value, options, gate, delay = 0, fails }) {
    const counts = { loads: 0, running: 0, peak: 0 };
    const load = async () => {
      counts.loads++;
      counts.peak = Math.max(counts.peak, ++counts.running);
      await passGate(gate);
      await sleep(delay * 1000);
      counts.running--;
      if (fails) throw new RuntimeError("the loader failed");
      return options.codec ? Buffer.from(value) : value;
    };
    const values = await Promise.all(keys.map((key) => cache.getOrLoad(key, load, converted(options))));
    return { values: options.codec ? values.map(String) : values, ...counts };
  },
  async read_many({ ids, rows }) {
    const calls = [];
    const load = (missing) => {
      calls.push(missing.toSorted());
      return missing.filter((id) => id in rows).map((id) => [id, rows[id]]);
    };
    return [Object.fromEntries(await cache.getOrLoadMany(ids, String, load)), calls];
  },
  update: ({ keys, gate, fails }) =>
    cache.update(keys, async () => {
      await passGate(gate);
      if (fails) throw new RuntimeError("the write failed");
    }),
  set: ({ key, value, options }) => cache.set(key, value, converted(options)),
  invalidate({ kind, names }) {
    const methods = { key: "invalidate", tag: "invalidateTag", prefix: "invalidatePrefix", all: "invalidateAll" };
    return cache[methods[kind]](kind === "key" ? names : names[0]);
  },
  async execute({ command }) {
    const reply = await rk.execute(...command);
    return Buffer.isBuffer(reply) ? String(reply) : reply;
  },
  lock({ name, options, gate, writes }) {
    const work = async ({ token, signal, set }) => {
      signal.addEventListener("abort", () => say({ at: `lost ${gate}`, time: monotonic() }));
      await passGate(gate, { token, time: monotonic() });
      if (writes) await set(...writes);
      return token;
    };
    const { value, ...rest } = converted(options);
    return value ? rk.election(name).campaign(value, work, rest) : rk.withLock(name, work, rest);
  },
  async observe({ name, count }) {
    let number = 0;
    for await (const leader of rk.election(name).observe()) {
      say({ at: `leader ${number}`, value: leader?.value ?? null });
      if (++number === count) return;
    }
  },
  async race({ folder, own, keys }) {
    const counts = { reads: 0, loads: 0, updates: 0, stale: 0 };
    const read = (name) => Number(readFileSync(`${folder}/${name}`));
    const write = (name, version) => {
      writeFileSync(`${folder}/${name}.new`, String(version));
      renameSync(`${folder}/${name}.new`, `${folder}/${name}`);
    };
    const writer = async () => {
      for (let version = 1; !gates.has("race"); version++) {
        try {
          await cache.update([own], () => write(own, version));
          write(`${own}.returned`, version);
          counts.updates++;
        } catch (error) {
          if (!(error instanceof Unavailable || error instanceof NotInvalidated)) throw error;
        }
        await sleep(Math.random() * 50);
      }
    };
    const reader = async () => {
      while (!gates.has("race")) {
        const key = keys[Math.floor(Math.random() * keys.length)];
        const least = read(`${key}.returned`);
        const load = () => {
          counts.loads++;
          return sleep(Math.random() * 30, read(key));
        };
        if ((await cache.getOrLoad(key, load)) < least) counts.stale++;
        counts.reads++;
        await sleep(2);
      }
    };
    await Promise.all([writer, reader, reader, reader, reader].map((task) => task()));
    return counts;
  },
  async count({ tasks }) {
    const [spans, outcomes] = [[], []];
    const task = async () => {
      while (!gates.has("count")) {
        let outcome = null;
        const work = async ({ token, isHeld, set }) => {
          const [began, number] = [monotonic(), Number(await rk.execute("GET", "n"))];
          await sleep(2);
          const ended = monotonic();
          if (isHeld()) spans.push([began, ended, token]);
          outcome = "unknown";
          await set("n", number + 1);
          outcome = number + 1;
        };
        await rk.withLock("counter", work, { ttlMs: 3000 }).catch((error) => {
          if (!(error instanceof RingkeepError)) throw error;
        });
        outcomes.push(outcome);
      }
    };
    await Promise.all(Array.from({ length: tasks }, task));
    return { spans, outcomes };
  },
};

async function serve(line) {
  const { id, step, given } = JSON.parse(line);
  try {
    say({ at: id, result: (await steps[step](given)) ?? null });
  } catch (error) {
    say({ at: id, error: error.name, message: error.message });
  }
}

createInterface({ input: process.stdin }).on("line", serve);
