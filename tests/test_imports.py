"""Imports go one way, and the core needs neither the server's packages nor gguf."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import jaxq

ROOT = Path(__file__).parents[1]


def imported_modules(folder):
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize(("folder", "allowed"), [("kernels", {"kernels"}), ("models", {"kernels", "models"})])
def test_imports_go_one_way(folder, allowed):
    modules = [name.split(".") for name in imported_modules(folder)]
    assert {parts[1] for parts in modules if parts[0] == "jaxq"} == allowed
    assert not {parts[0] for parts in modules} & {"kernels", "models"}


def test_the_core_imports_without_the_servers_packages_or_gguf():
    absent = [
        "fastapi",
        "starlette",
        "uvicorn",
        "pydantic",
        "prometheus_client",
        "llguidance",
        "gguf",
        "torch",
    ]
    core = "jaxq.kernels, jaxq.models.decoder, jaxq.text.engine, jaxq.cli.bench, jaxq.cli.doctor"
    program = f"import sys; sys.modules.update(dict.fromkeys({absent})); import {core}"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_every_public_name_exists():
    assert all(getattr(package, name) for package in (jaxq, jaxq.kernels) for name in package.__all__)
