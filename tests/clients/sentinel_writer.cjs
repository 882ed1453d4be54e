// Writes through Sentinels with the settings of docs/failover.md, until its input closes and a write succeeds.
//
//   sentinel_writer.cjs ioredis|node-redis HOST:PORT...
const { setTimeout: sleep } = require("node:timers/promises");
const Redis = require("ioredis");
const { createSentinel } = require("redis");

const KEY = `written${process.pid}`;

const clients = {
  async ioredis(sentinels) {
    const timeouts = { sentinelCommandTimeout: 500, connectTimeout: 500, socketTimeout: 2000 };
    const client = new Redis({ sentinels, name: "mymaster", failoverDetector: true, ...timeouts });
    client.on("error", () => {});
    return [(number) => client.rpush(KEY, number), () => client.lrange(KEY, 0, -1)];
  },
  async "node-redis"(sentinelRootNodes) {
    const client = createSentinel({
      name: "mymaster",
      sentinelRootNodes,
      sentinelClientOptions: { socket: { connectTimeout: 500, socketTimeout: 2000 }, pingInterval: 500 },
      nodeClientOptions: { socket: { connectTimeout: 500, socketTimeout: 2000 }, pingInterval: 500 },
    });
    await client.on("error", () => {}).connect();
    return [(number) => client.rPush(KEY, String(number)), () => client.lRange(KEY, 0, -1)];
  },
};

async function main(name, ...addresses) {
  const sentinels = addresses.map((one) => one.split(":")).map(([host, port]) => ({ host, port: Number(port) }));
  const [write, read] = await clients[name](sentinels);
  await write(0);
  console.log("writing");
  const acknowledged = [0];
  let [errors, longest, wroteAt, isOver] = [0, 0, performance.now(), false];
  process.stdin.resume().on("end", () => {
    isOver = true;
  });
  for (let number = 1; ; number++) {
    await sleep(5);
    const isLast = isOver;
    try {
      await write(number);
    } catch {
      errors++;
      continue;
    }
    acknowledged.push(number);
    [longest, wroteAt] = [Math.max(longest, performance.now() - wroteAt), performance.now()];
    if (isLast) break;
  }
  const kept = new Set((await read()).map(Number));
  const lost = acknowledged.filter((number) => !kept.has(number)).length;
  const result = { acknowledged: acknowledged.length, lost, errors, longest_pause_s: Math.round(longest / 10) / 100 };
  process.stdout.write(`${JSON.stringify(result)}\n`, () => process.exit());
}

main(...process.argv.slice(2));
