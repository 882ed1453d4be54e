"""Safe caching and locks on a Ringkeep cluster. `ringkeep.asyncio` has the same, with await."""

import pkgutil

from . import asyncio as asyncio
from ._locks import Leader
from .blocking import BloomFilter, Cache, Client, Election, Guard, Lock, connect
from .codecs import JSON, RAW, Codec
from .errors import (
    CommandFailed,
    Error,
    LockLost,
    NotAcquired,
    NotInvalidated,
    OutcomeUnknown,
    Refused,
    TimedOut,
    Unavailable,
)

# Stubs that a program generates from the .proto files are `ringkeep.v1`. This must not hide them.
__path__ = pkgutil.extend_path(__path__, __name__)

__all__ = [
    "JSON",
    "RAW",
    "BloomFilter",
    "Cache",
    "Client",
    "Codec",
    "CommandFailed",
    "Election",
    "Error",
    "Guard",
    "Leader",
    "Lock",
    "LockLost",
    "NotAcquired",
    "NotInvalidated",
    "OutcomeUnknown",
    "Refused",
    "TimedOut",
    "Unavailable",
    "connect",
]
