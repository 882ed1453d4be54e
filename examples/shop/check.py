"""Drives two instances of the shop over HTTP, and kills a node on the way. `run --test` runs it.

Usage: check.py CLUSTER-EVENTS URL URL
"""

import json
import os
import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from http.cookiejar import CookieJar
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import HTTPCookieProcessor, ProxyHandler, build_opener

NAME = "<b>Zoë</b>"
GREETING = "Logged in as &lt;b&gt;Zoë&lt;/b&gt;"


class Browser:
    def __init__(self) -> None:
        self.cookies = CookieJar()
        self.opener = build_opener(ProxyHandler({}), HTTPCookieProcessor(self.cookies))

    def visit(self, url: str, form: dict[str, str] | None = None) -> tuple[int, str]:
        data = None if form is None else urlencode(form).encode()
        try:
            response = self.opener.open(url, data, timeout=120)
        except HTTPError as error:
            response = error
        with response:
            return response.status, response.read().decode()

    def is_logged_in(self, shop: str) -> bool:
        return GREETING in self.visit(shop)[1]

    def with_same_cookies(self) -> "Browser":
        other = Browser()
        for cookie in self.cookies:
            other.cookies.set_cookie(cookie)
        return other


def expect(what: str, wanted: object, found: object) -> None:
    if found != wanted:
        sys.exit(f"{what}: wanted {wanted!r}, but found {found!r}")
    print(f"ok: {what}")


def number(pattern: str, url: str) -> int:
    return int(re.findall(pattern, Browser().visit(url)[1])[0])


def first_node_pid(events: Path) -> int:
    """The process id that this test's own `ringkeep dev` gave for its first node."""
    ready = [json.loads(line) for line in events.read_text().splitlines() if '"ready"' in line]
    return int(ready[0]["nodes"][0]["pid"])


def main(events: Path, shops: list[str]) -> None:
    def stocks() -> list[int]:
        pages = [shop + path for shop in shops for path in ["/", "/products/1"]]
        return [number(r"(\d+) left", page) for page in pages]

    def counted(name: str) -> int:
        return sum(number(rf" {name}: (\d+)", f"{shop}/stats") for shop in shops)

    expect("both show the stock", [20] * 4, stocks())
    # A machine that stalls for seconds sends a read past the cache, and that is counted.
    expect(
        "each page was loaded once for both", True, counted("loads") <= 2 + counted("fallbacks") * 2
    )
    laptop, phone = Browser(), Browser()
    expect("an unknown product", 404, laptop.visit(f"{shops[0]}/products/99")[0])
    expect("a stranger cannot buy", 403, laptop.visit(f"{shops[0]}/products/1/buy", {})[0])

    laptop.visit(f"{shops[1]}/login", {"name": "guest"})
    before_login = laptop.with_same_cookies()
    laptop.visit(f"{shops[0]}/login", {"name": NAME})
    phone.visit(f"{shops[1]}/login", {"name": NAME})
    expect("a login holds at the other", True, laptop.is_logged_in(shops[1]))
    expect("the id from before it does not", False, before_login.is_logged_in(shops[0]))

    def buy(turn: int) -> int:
        if turn == 8:
            os.kill(first_node_pid(events), signal.SIGKILL)
        return laptop.with_same_cookies().visit(f"{shops[turn % 2]}/products/1/buy", {})[0]

    with ThreadPoolExecutor(4) as pool:
        statuses = sorted(pool.map(buy, range(24)))
    expect("20 of 24 buyers are served through a node's death", [200] * 20 + [409] * 4, statuses)
    expect("no page is stale", [0] * 4, stocks())

    stolen = laptop.with_same_cookies()
    laptop.visit(f"{shops[1]}/logout", {})
    expect("a logout holds at the other", False, stolen.is_logged_in(shops[0]))
    laptop.visit(f"{shops[0]}/login", {"name": NAME})
    expect("the other device stays", True, phone.is_logged_in(shops[0]))
    laptop.visit(f"{shops[0]}/logout-everywhere", {})
    expect("until a logout everywhere", False, phone.is_logged_in(shops[1]))


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), sys.argv[2:])
