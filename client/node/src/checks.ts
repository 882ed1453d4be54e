// What calls are given is checked in the caller's own task, so that its mistake fails no one else's batch.

export function checkKey(key: unknown): string {
  if (typeof key !== "string" || !isWellFormed(key)) {
    throw new TypeError("a key, a tag or a name is a string of whole characters");
  }
  return key;
}

/** Any lone surrogate would be sent as the same bytes. */
function isWellFormed(text: string): boolean {
  return !/\p{Surrogate}/u.test(text);
}

/** Without repeats. One string is refused, since it would pass for its letters. */
export function checkKeys(what: string, keys: Iterable<string>): string[] {
  if (typeof keys === "string") throw new TypeError(`${what} is an array, such as [${JSON.stringify(keys)}]`);
  return Array.from(new Set(keys), checkKey);
}

export function checkMs(name: string, ms: number, most = Number.MAX_SAFE_INTEGER): number {
  if (!(typeof ms === "number" && ms >= 0 && ms <= most)) {
    throw new RangeError(`${name} is a number of milliseconds, from 0 to ${most}`);
  }
  return Math.ceil(ms);
}

export function checkNames(given: object, known: readonly string[]): void {
  const unknown = Object.keys(given).find((name) => !known.includes(name));
  if (unknown) throw new TypeError(`there is no option ${JSON.stringify(unknown)}; there are ${known.join(", ")}`);
}

export function warn(message: string): void {
  process.emitWarning(message, "RingkeepWarning");
}

/** These would change or hold up a connection that locks rely on. */
const FOR_OWN_CONNECTIONS =
  /^((RK\.)?SELECT|MULTI|EXEC|DISCARD|WATCH|AUTH|HELLO|RESET|QUIT|CLIENT|MONITOR|.?(UN)?SUBSCRIBE|B[LRZ].*(POP|MOVE).*|WAIT.*|RK\.(LOCK|GET))$/i;

export function checkCommand<T>(command: T[]): T[] {
  const name = String(command[0]);
  if (
    FOR_OWN_CONNECTIONS.test(name) ||
    (/^XREAD/i.test(name) && command.some((word) => /^BLOCK$/i.test(String(word))))
  ) {
    throw new TypeError(`${name} needs a connection of its own, so send it with a Redis client`);
  }
  return command;
}
