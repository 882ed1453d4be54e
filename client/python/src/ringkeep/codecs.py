"""How values become bytes."""

import json
from typing import Any, Protocol


class Codec(Protocol):
    """A value that `encode` raises on is not cached. One that `decode` raises on is a miss."""

    def encode(self, value: Any, /) -> bytes: ...

    def decode(self, data: bytes, /) -> Any: ...


class _Json:
    def encode(self, value: Any) -> bytes:
        text = json.dumps(value, allow_nan=False, ensure_ascii=False, separators=(",", ":"))
        if json.loads(text) != value:
            raise ValueError("JSON would change it, as it does a tuple or a key that is no string")
        return text.encode()

    def decode(self, data: bytes) -> Any:
        return json.loads(data.decode())


class _Raw:
    def encode(self, value: bytes) -> bytes:
        return bytes(memoryview(value))

    def decode(self, data: bytes) -> bytes:
        return data


JSON: Codec = _Json()
"""The default, which the Rust and Node libraries share."""

RAW: Codec = _Raw()
"""Values are bytes, and are stored as they are."""
