// What only Node has. tests/libraries runs it, with the cluster's Redis ports in NODES.
import assert from "node:assert/strict";
import { once } from "node:events";
import { after, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import express from "express";
import session from "express-session";
import { connect, LockLost, TimedOut } from "ringkeep";
import { RingkeepStore } from "ringkeep/express-session";

const rk = await connect(process.env.NODES, { namespace: `node${process.pid}` });
const cache = rk.cache();
after(() => rk.close());

test("a value that JSON would change is not cached, and a large integer is not rounded", async () => {
  for (const [key, value] of [new Date(), Number.NaN, { a: undefined }, new Map(), 1n, 2 ** 60].entries()) {
    assert.equal(await cache.getOrLoad(String(key), () => value), value);
    assert.equal(await cache.getOrLoad(String(key), () => "next"), "next");
  }
  await cache.set("large", 0, { codec: { encode: () => "9007199254740993" } });
  assert.equal(await cache.getOrLoad("large", () => "loaded"), "loaded");
});

test("functions are wrapped", async () => {
  let calls = 0;
  const product = cache.cached(
    (id) => `product:${id}`,
    async (id) => id + calls++,
  );
  const sell = rk.locked(
    (id) => `stock:${id}`,
    (guard, id) => guard.isHeld() && id,
  );
  assert.deepEqual([await product(7), await product(7), await sell(7)], [7, 7, 7]);
});

test("a slow loader is aborted, and so is a wait for a lock", async () => {
  await assert.rejects(
    cache.getOrLoad("slow", (signal) => sleep(60_000, 1, { signal }), { timeoutMs: 100 }),
    TimedOut,
  );
  const guard = await rk.lock("k");
  await assert.rejects(rk.lock("k", { signal: AbortSignal.timeout(100), ttlMs: 3_600_000 }), { name: "TimeoutError" });
  await guard.release();
  await rk.withLock("k", () => {}, { waitMs: 30_000 });
});

test("a client that is closed leaves the queue", async () => {
  const [guard, own] = [
    await rk.lock("closing"),
    await connect(process.env.NODES, { namespace: `node${process.pid}` }),
  ];
  const waiters = async () => (await rk.execute("RK.LOCKINFO", "closing")).at(-1);
  const waiting = assert.rejects(own.lock("closing", { ttlMs: 3_600_000 }), /closed/);
  while ((await waiters()) === 0) await sleep(10);
  await own.close();
  assert.equal(await waiters(), 0);
  await Promise.all([waiting, guard.release()]);
});

test("a holder that blocks its event loop knows that it has lost its lock", async () => {
  const work = ({ isHeld, signal }) => {
    Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 1100);
    assert.deepEqual([isHeld(), signal.aborted], [false, true]);
  };
  await assert.rejects(rk.withLock("blocked", work, { ttlMs: 1000 }), LockLost);
});

test("no request in flight undoes a logout", async (context) => {
  const app = express().use(
    session({ store: new RingkeepStore(rk), secret: "test", resave: true, saveUninitialized: false }),
  );
  const actions = {
    show() {},
    login: (own) => Object.assign(own, { user: { name: "ada" } }),
    cart: (own) => Object.assign(own, { cart: [7], user: { ...own.user, seen: true } }),
    forget: (own) => delete own.user,
    destroy: (own) => new Promise((resolve) => own.destroy(resolve)),
    regenerate: (own) => new Promise((resolve) => own.regenerate(resolve)),
  };
  app.get("/:action", async (request, response) => {
    if (request.query.slow) await new Promise((resume) => app.emit("loaded", resume));
    await actions[request.params.action](request.session);
    response.json({ user: request.session?.user, cart: request.session?.cart });
  });
  const server = app.listen(0, "127.0.0.1");
  context.after(() => server.close());
  await once(server, "listening");
  const ask = async (path, cookie = "") => {
    const response = await fetch(`http://127.0.0.1:${server.address().port}/${path}`, { headers: { cookie } });
    return [await response.json(), response.headers.get("set-cookie")?.split(";")[0]];
  };
  for (const [logout, left] of [
    ["destroy", {}],
    ["regenerate", {}],
    ["forget", { cart: [7] }],
  ]) {
    const [, cookie] = await ask("login");
    assert.deepEqual((await ask("show", cookie))[0], { user: { name: "ada" } });
    const [[resume], inFlight] = await Promise.all([once(app, "loaded"), { done: ask("cart?slow=1", cookie) }]);
    await ask(logout, cookie);
    resume();
    await inFlight.done;
    assert.deepEqual((await ask("show", cookie))[0], left, logout);
  }
});
