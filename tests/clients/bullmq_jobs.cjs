// Sends empty jobs through BullMQ, to 4 workers that take 16 at once, and prints what became of them.
//
//   bullmq_jobs.cjs HOST:PORT JOBS SECONDS [PREFIX]
//
// The jobs are added over SECONDS. With 0, all are added before the workers start, and the rate is theirs.
const { setTimeout: sleep } = require("node:timers/promises");
const { Queue, Worker } = require("bullmq");

// Longer than a job's lock and the next check for stalled jobs, which are 30 s each.
const PATIENCE_MS = 75_000;
const BATCH = 20;

async function main(address, jobs, seconds, prefix) {
  const [host, port] = address.split(":");
  const options = { connection: { host, port: Number(port) }, ...(prefix && { prefix }) };
  const name = `jobs${process.pid}`;
  const queue = new Queue(name, options).on("error", () => {});
  const [acknowledged, runs] = [new Set(), new Map()];
  let [ranAt, startedAt] = [0, 0];
  const work = async ({ data }) => {
    runs.set(data.n, (runs.get(data.n) ?? 0) + 1);
    ranAt = performance.now();
  };
  const startWorkers = () => {
    startedAt = performance.now();
    return [1, 2, 3, 4].map(() => new Worker(name, work, { ...options, concurrency: 16 }).on("error", () => {}));
  };
  const early = seconds > 0 ? startWorkers() : null;
  const began = performance.now();
  for (let first = 0; first < jobs; first += BATCH) {
    const add = (_, at) => queue.add("empty", { n: first + at }).then(() => acknowledged.add(first + at));
    await Promise.allSettled(Array.from({ length: Math.min(BATCH, jobs - first) }, add));
    const early = began + (first / jobs) * seconds * 1000 - performance.now();
    if (early > 0) await sleep(early);
  }
  const workers = early ?? startWorkers();
  const lost = () => [...acknowledged].filter((n) => !runs.has(n)).length;
  ranAt = Math.max(ranAt, performance.now());
  while (lost() > 0 && performance.now() < ranAt + PATIENCE_MS) await sleep(100);
  const repeated = [...runs.values()].filter((count) => count > 1).length;
  const rate = Math.round((runs.size * 1000) / (ranAt - startedAt));
  console.log(JSON.stringify({ acknowledged: acknowledged.size, lost: lost(), repeated, rate }));
  await Promise.all([queue, ...workers].map((one) => one.close()));
}

const [address, jobs, seconds, prefix] = process.argv.slice(2);
main(address, Number(jobs), Number(seconds), prefix);
