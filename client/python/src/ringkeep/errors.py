"""What can go wrong. After a `Refused`, nothing has changed."""


class Error(Exception):
    """The base of all of this library's errors."""


class Refused(Error):
    """The call changed nothing."""


class Unavailable(Refused):
    """No node could be reached, or a shard had no quorum. Trying again is safe."""


class NotAcquired(Refused):
    """The lock was not free within the wait."""


class LockLost(Refused):
    """The lock has run out or was broken, so another may hold it."""


class OutcomeUnknown(Error):
    """The write may have taken effect, or may still."""


class NotInvalidated(Error):
    """An update's write ran, but the cluster could not be told. Its holds run out by themselves."""


class TimedOut(Error, TimeoutError):
    """A read through the cache took longer than its `timeout`."""


class CommandFailed(Error):
    """A script, or a command of a transaction, failed. What else it wrote has taken effect."""
