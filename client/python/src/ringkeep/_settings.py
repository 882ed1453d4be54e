"""What a client is told when it is made, and the checks of what its calls are given."""

import math
import os
import re
from collections.abc import Iterable
from typing import Any, NamedTuple, TypedDict, TypeVar
from urllib.parse import urlsplit

T = TypeVar("T")
Key = str | bytes
Command = tuple[str | bytes | int | float, ...]

DEFAULT_PORT = 7500
# These would change or hold up a connection that locks rely on.
_FOR_OWN_CONNECTIONS = re.compile(
    rb"(RK\.)?SELECT|MULTI|EXEC|DISCARD|WATCH|AUTH|HELLO|RESET|QUIT|CLIENT|MONITOR|.?(UN)?SUBSCRIBE"
    rb"|B[LRZ].*(POP|MOVE).*|WAIT.*|RK\.(LOCK|GET)"
)


class Settings(TypedDict, total=False):
    namespace: str
    """Of locks, filters and commands: `default` unless set. The cache's is derived from it."""
    user: str
    password: str
    tls_ca: str | os.PathLike[str]
    """The cluster's `ca.pem`. It turns TLS on."""
    timeout: float
    """For how many seconds a call is tried while the cluster is away: 10 unless set."""


class Endpoint(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"


def parse_endpoints(endpoints: str | Iterable[str]) -> list[Endpoint]:
    parsed = []
    for text in endpoints.split(",") if isinstance(endpoints, str) else endpoints:
        url = urlsplit(f"//{text.strip()}")
        if not url.hostname or url.path or url.username is not None:
            # The text is not quoted, since a URL may hold a password.
            raise ValueError("an endpoint is HOST:PORT; a user and a password are settings")
        parsed.append(Endpoint(url.hostname, url.port or DEFAULT_PORT))
    if not parsed:
        raise ValueError("give at least one endpoint, such as 127.0.0.1:7500")
    return parsed


def connection_options(settings: Settings) -> dict[str, Any]:
    """As redis-py names them."""
    if unknown := settings.keys() - Settings.__annotations__.keys():
        raise TypeError(f"there is no setting {min(unknown)!r}")
    if "password" in settings and "tls_ca" not in settings:
        raise ValueError("a password is sent only over TLS, so give tls_ca too")
    options: dict[str, Any] = {
        "username": settings.get("user"),
        "password": settings.get("password"),
    }
    if "tls_ca" in settings:
        with open(settings["tls_ca"], encoding="utf-8-sig") as file:
            options |= {"ssl_ca_data": file.read(), "ssl_check_hostname": True}
        if "-----BEGIN CERTIFICATE-----" not in options["ssl_ca_data"]:
            raise ValueError(f"{settings['tls_ca']} holds no certificate as PEM text")
    return options


def millis(seconds: float) -> int:
    return math.ceil(seconds * 1000)


def check_seconds(name: str, seconds: float) -> None:
    if not 0 <= seconds < math.inf:
        raise ValueError(f"{name} is a number of seconds, from 0 up")


def listed(name: str, items: Iterable[T]) -> list[T]:
    """Without repeats. One string is refused, since it would pass for its letters."""
    if isinstance(items, str | bytes):
        raise TypeError(f"{name} is a list, such as [{items!r}]")
    return list(dict.fromkeys(items))


def to_bytes(key: Key) -> bytes:
    """Checked in the caller's own task, so that its mistake fails no one else's batch."""
    if isinstance(key, str):
        return key.encode()
    if isinstance(key, bytes):
        return key
    raise TypeError(f"a key, a tag or a name is a str or bytes, not {type(key).__name__}")


def check_command(command: Command) -> Command:
    name, *rest = (
        to_bytes(word[:16]).upper() for word in command[:9] if isinstance(word, str | bytes)
    )
    if _FOR_OWN_CONNECTIONS.fullmatch(name) or (name.startswith(b"XREAD") and b"BLOCK" in rest):
        raise ValueError(f"{name.decode()} needs a connection of its own, so send it with redis-py")
    return command
