"""Generates the client from the .proto files. An application does this in its build instead."""

import functools
import importlib
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

import grpc
from grpc_tools import protoc  # type: ignore[import-untyped]

PROTO_DIR = Path(__file__).resolve().parents[2] / "proto"
TIMEOUT_S = 15


@functools.cache
def compile_all() -> tempfile.TemporaryDirectory[str]:
    """The files import each other, so all are needed. The cache keeps them until the exit."""
    out = tempfile.TemporaryDirectory()
    flags = [f"-I{PROTO_DIR}", f"--python_out={out.name}", f"--grpc_python_out={out.name}"]
    files = [str(path) for path in PROTO_DIR.glob("ringkeep/v1/*.proto")]
    if protoc.main(["protoc", *flags, *files]) != 0:
        sys.exit(f"cannot compile the .proto files in {PROTO_DIR}")
    sys.path.insert(0, out.name)
    return out


def load(name: str) -> tuple[ModuleType, ModuleType]:
    """Returns a .proto file's messages and stubs."""
    compile_all()
    module = f"ringkeep.v1.{name}_pb2"
    return importlib.import_module(module), importlib.import_module(f"{module}_grpc")


@contextmanager
def connect() -> Iterator[grpc.Channel]:
    """Connects to the first of RINGKEEP_ENDPOINTS. A failed call ends the program."""
    endpoints = os.environ.get("RINGKEEP_ENDPOINTS", "127.0.0.1:7400")
    with grpc.insecure_channel(endpoints.split(",")[0]) as channel:
        try:
            yield channel
        except grpc.RpcError as error:
            sys.exit(f"{error.code().name}: {error.details()}")
