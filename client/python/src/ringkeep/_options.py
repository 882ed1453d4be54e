"""The settings in which a cache's reads may differ, and what they make of a value."""

import dataclasses
import random
from collections.abc import Iterable
from functools import cached_property
from typing import Any, TypedDict

from ._filters import Filter
from ._keeper import log
from ._settings import Command, Key, check_seconds, listed, millis, to_bytes
from .codecs import JSON, Codec

TICKET_TTL = 3
MAX_VALUE_BYTES = 8 << 20
MAX_TTL = 100 * 365 * 86_400


class ReadOptions(TypedDict, total=False):
    """Times are in seconds. `docs/python.md` has the defaults."""

    ttl: float
    not_found_ttl: float
    jitter: float
    tags: Iterable[Key]
    stale_while_revalidate: float
    refresh_ahead: float
    timeout: float
    codec: Codec


@dataclasses.dataclass(frozen=True)
class Options:
    ttl: float = 300
    not_found_ttl: float = 10
    jitter: float = 0.1
    tags: Iterable[Key] = ()
    stale_while_revalidate: float = 0
    refresh_ahead: float = 0
    timeout: float = 30
    codec: Codec = JSON
    _filter: Filter | None = None
    _caches_none: bool = False
    """`None` is a value like any other, and not "not found"."""

    def __post_init__(self) -> None:
        for name in ("ttl", "not_found_ttl", "stale_while_revalidate", "refresh_ahead", "timeout"):
            check_seconds(name, getattr(self, name))
        if not 0 < self.ttl <= MAX_TTL - self.stale_while_revalidate:
            raise ValueError("ttl must be from 1 ms to 100 years, with its stale period")
        if not 0 <= self.jitter <= 1:
            raise ValueError("jitter is a share from 0 to 1, such as 0.1")
        object.__setattr__(self, "tags", tuple(map(to_bytes, listed("tags", self.tags))))

    def replace(self, changes: ReadOptions) -> "Options":
        """Tags add up."""
        if not changes:
            return self
        tags = (*self.tags, *listed("tags", changes.get("tags", ())))
        return Options(**{**self._fields, **changes, "tags": tags})

    @cached_property
    def _fields(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @property
    def tag_words(self) -> Command:
        return tuple(word for tag in self.tags for word in ("TAG", tag))

    @cached_property
    def get_words(self) -> Command:
        """What follows the key in `RK.GET`."""
        words: Command = (TICKET_TTL * 1000, *self.tag_words)
        if self.stale_while_revalidate:
            words += ("STALE", millis(self.stale_while_revalidate))
        if self.refresh_ahead:
            words += ("AHEAD", millis(min(self.refresh_ahead, self.ttl / 2)))
        return (*words, "FILTER", *self._filter) if self._filter else words

    def is_absent(self, value: Any) -> bool:
        return value is None and not self._caches_none

    def encode(self, key: bytes, value: Any) -> bytes | None:
        """`None` for what cannot be stored."""
        try:
            data = self.codec.encode(value)
            if not isinstance(data, bytes):
                raise TypeError("the codec gave no bytes")
        except Exception as error:  # noqa: BLE001
            log.warning("the value of %r is not cached: %r", key, error)
            return None
        if len(data) > MAX_VALUE_BYTES:
            log.warning("the value of %r is past the limit of 8 MiB, so it is not cached", key)
            return None
        return data

    def entry_words(self, key: bytes, value: Any) -> Command:
        """What follows the ticket in `RK.FILL`. Nothing, if the value is not to be stored."""
        share = 1 - self.jitter * random.random()
        if self.is_absent(value):
            ttl = min(self.not_found_ttl, self.ttl)
            return (max(1, millis(ttl * share)),) if ttl else ()
        data = self.encode(key, value)
        stale = ("STALE", millis(self.stale_while_revalidate))
        return () if data is None else (max(1, millis(self.ttl * share)), data, *stale)
