// A hit of the Node library, to node-redis's GET and JSON.parse. The argument is a Redis port, as HOST:PORT.
import assert from "node:assert/strict";
import { createRequire } from "node:module";
import { connect } from "../client/node/dist/index.js";

const { createClient } = createRequire(new URL("../client/node/", import.meta.url))("@redis/client");
const [ROUNDS, MS] = [25, 200];
const ROW = { name: "Kettle", price: 250, text: "x".repeat(60) };
const KEYS = Array.from({ length: 100 }, (_, number) => `hit:${number}`);

async function rate(read, callers) {
  const end = performance.now() + MS;
  let reads = 0;
  const caller = async () => {
    while (performance.now() < end) assert.equal((await read(KEYS[reads++ % KEYS.length])).price, ROW.price);
  };
  await Promise.all(Array.from({ length: callers }, caller));
  return (reads * 1000) / MS;
}

const rk = await connect(process.argv[2]);
const cache = rk.cache({ namespace: "default" });
const plain = await createClient({ url: `redis://${process.argv[2]}` }).connect();
await Promise.all(KEYS.map((key) => cache.set(key, ROW)));
const reads = [(key) => cache.getOrLoad(key, Object), async (key) => JSON.parse(await plain.get(key))];
for (const callers of [1, 50]) {
  const rates = [[], []];
  for (let turn = 0; turn < 2 * ROUNDS; turn++) rates[turn % 2].push(await rate(reads[turn % 2], callers));
  const [ours, theirs] = rates.map((all) => all.sort((a, b) => a - b)[ROUNDS >> 1]);
  console.log(`node, ${callers} at once: ${ours} hits and ${theirs} GETs a second, ${(ours / theirs).toFixed(2)}`);
}
await Promise.all([rk.close(), plain.close()]);
