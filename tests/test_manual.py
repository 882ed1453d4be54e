"""Runs the manual's samples against `ringkeep dev`, as written, and checks its links.

    python tests/test_manual.py

It runs in a network namespace of its own, so that the samples' fixed ports are free. Needs
`cargo build` first, user namespaces, and what .ci/run installs.
"""

import contextlib
import glob
import os
import re
import signal
import subprocess
import sys
import textwrap
import time
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")).resolve()
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "examples/README.md"])
PATIENCE_S = 120
RUNBOOK = ["operations", "monitoring", "backups", "security"]
# Building, and the scripts that .ci/run or a benchmark runs.
BUILDS = ("cargo ", "benches/", "examples/shop/run")

DJANGO = """
import django
from django.conf import settings

databases = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}}
given = {name: value for name, value in globals().items() if name.isupper()}
settings.configure(SECRET_KEY="test", DATABASES=databases, **given)
django.setup()
from django.core.cache import caches

caches["default"].set("key", "value")
assert caches["default"].get("key") == "value"
"""
# What shows that a page's samples work. It runs after them, in the same program.
CHECKS = {
    ("start", "python"): """
        assert rk.execute("GET", "report:state") == b"done"
        """,
    ("rk-commands", "python"): """
        assert r.get("report:state") == b"done" and r.execute_command("RK.LOCKINFO", "report") is None
        """,
    ("redis", "python"): DJANGO
    + textwrap.dedent("""
        from django.contrib.sessions.backends.cache import SessionStore
        from flask import session

        SessionStore().create()

        @app.get("/")
        def count():
            session["visits"] = session.get("visits", 0) + 1
            cache.set("visits", session["visits"])
            return str(cache.get("visits"))

        browser = app.test_client()
        assert [browser.get("/").text for _ in "12"] == ["1", "2"]
        """),
    ("failover", "python"): DJANGO
    + textwrap.dedent("""
        app.send_task("job", queue="sentinels")
        assert r.llen("sentinels") == 1
        """),
    ("queues", "python"): """
        import redis

        app.send_task("job", queue="plain")
        assert redis.Redis(port=7500).llen("plain") == 1
        """,
    ("redis", "js"): """
        app.get("/", (request, response) => response.send(String((request.session.visits = 1))));
        await new Promise((listens) => app.listen(8080, listens));
        await (await fetch("http://127.0.0.1:8080/")).text();
        process.exit((await client.keys("sess:*")).length === 1 ? 0 : 1);
        """,
    ("failover", "js"): """
        await redis.set("through", "sentinels");
        process.exit((await client.get("through")) === "sentinels" ? 0 : 1);
        """,
    ("queues", "js"): """
        worker.on("completed", () => process.exit(0));
        await queue.add("welcome", { to: "ada" });
        """,
}
# The shell samples of these pages, in an order in which each finds the keys that it expects.
SHELL_PAGES = ["start", "redis", "grpc", "cli", "caching", "events", "queues"]


def blocks_of(path):
    """Each block's language, the rest of its fence, and its text."""
    fenced = r"^ *```(\w+)([^\n]*)\n(.*?)^ *```"
    found = re.findall(fenced, path.read_text(), re.DOTALL | re.MULTILINE)
    return [(language, rest.strip(), textwrap.dedent(text)) for language, rest, text in found]


def samples(page, wanted):
    blocks = blocks_of(ROOT / f"docs/{page}.md")
    texts = [text for language, _, text in blocks if language == wanted]
    assert texts, f"{page}.md has no sample in {wanted}"
    return texts


def run(*command, **options):
    return subprocess.run(command, check=True, text=True, timeout=PATIENCE_S, **options)


def until(holds):
    deadline = time.monotonic() + PATIENCE_S
    while not holds():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.1)


def succeeds(*command):
    return subprocess.run(command, check=False, capture_output=True).returncode == 0


@contextlib.contextmanager
def running(*command, **options):
    """Until the end of the block, where it gets a Ctrl-C."""
    # A shell's background job ignores that signal, and its children would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen(command, start_new_session=True, text=True, **options) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGINT)
            try:
                process.wait(PATIENCE_S)
            finally:
                process.kill()


def run_shell(text):
    if text.startswith(BUILDS):
        return
    *first, last = text.splitlines()
    if not last.endswith("# runs until Ctrl-C"):
        run("bash", "-ec", text)
        return
    run("bash", "-ec", "\n".join(first))
    with running("bash", "-c", last) as process, pytest.raises(subprocess.TimeoutExpired):
        process.wait(3)


@pytest.fixture(scope="module", autouse=True)
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    (folder / "examples").symlink_to(ROOT / "examples")
    (folder / "node_modules").symlink_to(TARGET / "npm/node_modules")
    with contextlib.chdir(folder), running("ringkeep", "dev"):
        until(lambda: succeeds("ringkeep", "cluster", "status", "--check"))
        yield


@pytest.mark.parametrize("page", SHELL_PAGES)
def test_shell(page):
    for text in samples(page, "sh"):
        run_shell(text)


@pytest.mark.parametrize(("page", "language"), CHECKS)
def test_program(page, language):
    interpreter, name = (
        (sys.executable, "sample.py") if language == "python" else ("node", "sample.mjs")
    )
    check = textwrap.dedent(CHECKS[page, language])
    Path(name).write_text("\n".join([*samples(page, language), check]))
    run(interpreter, name)


def test_the_django_backend():
    named = {name: text for _, name, text in blocks_of(ROOT / "docs/python.md")}
    check = """
        from types import SimpleNamespace

        tea = SimpleNamespace(id=7, price=250, save=lambda: None)
        assert page_of(tea) == "Only 250!"
        set_price(tea, 300)
        assert page_of(tea) == "Only 300!"
        """
    program = named["settings.py"] + DJANGO + named["views.py"] + textwrap.dedent(check)
    run(sys.executable, "-c", program)


def test_the_import_format():
    (lines,) = samples("cli", "json")
    run("ringkeep", "import", "-", "--namespace", "imported", input=lines)


@pytest.mark.parametrize("page", ["settings", "backups"])
def test_settings(page):
    (text,) = samples(page, "toml")
    Path("settings.toml").write_text(text)
    run("ringkeep", "completions", "bash", "--config", "settings.toml", stdout=subprocess.DEVNULL)


def test_the_first_programs_dependencies():
    """Its code is compiled with the client's tests, and may use no crate but these."""
    listed = tomllib.loads(samples("client", "toml")[0])["dependencies"]
    used = set(re.findall(r"(?<![:\w])([a-z_]+)::", samples("client", "rust")[0])) - {"std", "str"}
    assert used and used <= {name.replace("-", "_") for name in listed}


def test_moving_from_redis():
    run("ringkeep", "del", "--all")
    with running("valkey-server", "--save", "", stdout=subprocess.DEVNULL):
        until(lambda: succeeds("redis-cli", "set", "moved", "there and back"))
        dry_run, follow, back = samples("moving-from-redis", "sh")
        run_shell(dry_run)
        with running("bash", "-c", follow) as copy:
            until(lambda: succeeds("ringkeep", "get", "moved"))
        assert copy.returncode == 0
        run_shell(back)
        assert run("redis-cli", "get", "moved", capture_output=True).stdout == "there and back\n"


def test_following():
    Path("rules.toml").write_text(samples("following", "toml")[0])
    Path("follower.password").write_text("secret\n")
    # PostgreSQL refuses to run as root, which this namespace's user is.
    as_user = ["unshare", "--map-user=1"]
    run(*as_user, "initdb", "-D", "postgres", "-U", "follower", "-A", "trust", "--no-sync")
    with running(*as_user, "postgres", "-D", "postgres", "-k", "", "--wal_level=logical"):
        psql = ["psql", "-h", "127.0.0.1", "-U", "follower", "-c"]
        until(lambda: succeeds(*psql, "CREATE DATABASE shop", "postgres"))
        table = """CREATE TABLE products (id int PRIMARY KEY, category_id int);
            ALTER TABLE products REPLICA IDENTITY FULL;
            CREATE PUBLICATION ringkeep_shop FOR TABLE products"""
        run(*psql, table, "shop")
        run_shell(samples("following", "sh")[0])


def test_every_sample_is_compiled_or_run():
    compiled = re.findall(r"/([\w-]+)\.md", (ROOT / "client/src/lib.rs").read_text())
    covered = {
        "rust": compiled,
        "sh": [*SHELL_PAGES, *RUNBOOK, "moving-from-redis", "following"],
        # tests/libraries runs the pages of the two libraries.
        "python": ["python", *(page for page, language in CHECKS if language == "python")],
        "js": ["node", *(page for page, language in CHECKS if language == "js")],
        "toml": ["settings", "backups", "client", "following"],
        "json": ["cli"],
    }
    left = [
        (path.name, text)
        for path in PAGES
        for language, _, text in blocks_of(path)
        if language != "text" and not text.startswith(BUILDS)
        if path.stem not in covered.get(language, [])
    ]
    assert left == []


def anchors_of(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    broken = []
    for page in PAGES:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append((page.name, name, anchor))
    assert broken == []


if __name__ == "__main__":
    folders = [str(TARGET / "debug"), os.environ["PATH"], *glob.glob("/usr/lib/postgresql/*/bin")]
    os.environ.update(
        PATH=":".join(folders),
        PYTHONPATH=str(ROOT / "client/python/src"),
        PYTHONDONTWRITEBYTECODE="1",
    )
    inside = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", __file__, *sys.argv[1:]]
    os.execvp("unshare", [*inside, *command])
