/** The base of all of this library's errors. */
export class RingkeepError extends Error {
  override name = this.constructor.name;
}

/** The call changed nothing. */
export class Refused extends RingkeepError {}

/** No node could be reached, or a shard had no quorum. Trying again is safe. */
export class Unavailable extends Refused {}

/** The lock was not free within the wait. */
export class NotAcquired extends Refused {}

/** The lock has run out or was broken, so another may hold it. */
export class LockLost extends Refused {}

/** The write may have taken effect, or may still. */
export class OutcomeUnknown extends RingkeepError {}

/** A read through the cache took longer than its `timeoutMs`. */
export class TimedOut extends RingkeepError {}

/** An update's write ran, but the cluster could not be told. Its holds run out by themselves. */
export class NotInvalidated extends RingkeepError {
  constructor(
    /** What the write returned. */
    readonly result: unknown,
    cause: unknown,
  ) {
    super(`the write ran, but the cluster was not told: ${cause}`, { cause });
  }
}

/** A script, or a command of a transaction, failed. What else it wrote has taken effect. */
export class CommandFailed extends RingkeepError {}
