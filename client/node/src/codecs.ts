import { isDeepStrictEqual } from "node:util";

/** A value that `encode` throws on is not cached. One that `decode` throws on is a miss. */
export interface Codec {
  encode(value: unknown): Buffer | string;
  decode(data: Buffer): unknown;
}

function parse(text: string): unknown {
  const exact = (_: string, value: unknown) => {
    if (Number.isInteger(value) && !Number.isSafeInteger(value)) throw new RangeError("an integer is past 2^53");
    return value;
  };
  // Other languages store integers that a number here would round.
  return /\d{16}/.test(text) ? JSON.parse(text, exact) : JSON.parse(text);
}

/** The default, which the Rust and Python libraries share. */
export const json: Codec = {
  encode(value) {
    const text = JSON.stringify(value);
    // The clone has no prototypes of its own, so a driver's row passes as a plain object.
    if (!isDeepStrictEqual(parse(text), structuredClone(value))) {
      throw new TypeError("JSON would change it, as it does a Date, a Map, NaN or undefined");
    }
    return text;
  },
  decode: (data) => parse(data.toString()),
};

/** Values are Buffers, and are stored as they are. */
export const raw: Codec = {
  encode(value) {
    if (!Buffer.isBuffer(value)) throw new TypeError("it is no Buffer");
    return value;
  },
  decode: (data) => Buffer.from(data),
};
