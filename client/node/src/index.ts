export type { Cache } from "./cache.js";
export { type CacheOptions, Client, connect } from "./client.js";
export type { Settings } from "./cluster.js";
export { type Codec, json, raw } from "./codecs.js";
export type { Election, Leader } from "./election.js";
export * from "./errors.js";
export type { BloomFilter, RebuildOptions } from "./filter.js";
export type { Guard, LockOptions } from "./locks.js";
export type { ReadOptions } from "./options.js";
