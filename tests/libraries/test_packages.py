"""The packages install outside the checkout, and run the examples of their manuals."""

import os
import re
import shutil
import subprocess
import sys

import pytest
from harness import ROOT


def run(*command, **options):
    subprocess.run(command, check=True, timeout=300, **options)


def examples_of(page, language, cluster):
    """As one program. A block whose fence says more than its language is not run."""
    blocks = re.findall(
        rf"^```{language}\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.DOTALL | re.MULTILINE
    )
    assert len(blocks) > 5
    return re.sub(
        r"127\.0\.0\.1:750(\d)", lambda found: cluster.endpoints[int(found[1])], "\n".join(blocks)
    )


def test_nodes_own_tests(cluster):
    run(
        "node",
        "--test",
        cwd=ROOT / "client/node",
        env={**os.environ, "NODES": ",".join(cluster.endpoints)},
    )


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_python_installs_and_runs_its_manual(cluster, tmp_path, source):
    copy, pip = (
        tmp_path / "repository",
        [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"],
    )
    shutil.copytree(ROOT / "client/python", copy / "client/python")
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, copy / "client/python")
        # The oldest that it says it supports.
        wanted = [*tmp_path.glob("*.whl"), "redis==5.2.0"]
    else:
        git = ["git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@localhost"]
        for step in (["init", "--quiet"], ["add", "."], ["commit", "--quiet", "--message", "test"]):
            run(*git, *step)
        wanted = [f"git+file://{copy}#subdirectory=client/python"]
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    run(*pip, "--python", python, "install", *wanted)
    assert list(tmp_path.glob("venv/lib/*/site-packages/ringkeep/py.typed"))
    (tmp_path / "manual.py").write_text(examples_of("python.md", "python", cluster))
    cluster.command("namespace", "flush", "cache")
    run(python, "-I", "manual.py", cwd=tmp_path)


def test_node_installs_and_runs_its_manual(cluster, tmp_path):
    npm = ["npm", "--silent", "--no-audit", "--no-fund"]
    run(*npm, "pack", "--pack-destination", tmp_path, cwd=ROOT / "client/node")
    (tmp_path / "package.json").write_text('{"type": "module"}')
    run(
        *npm,
        "install",
        *tmp_path.glob("*.tgz"),
        "express@5.3.0",
        "express-session@1.19.0",
        cwd=tmp_path,
    )
    (tmp_path / "manual.js").write_text(examples_of("node.md", "js", cluster))
    cluster.command("namespace", "flush", "cache")
    run("node", "manual.js", cwd=tmp_path)
    run("node", "--input-type=commonjs", "--eval", 'require("ringkeep").connect.name', cwd=tmp_path)
