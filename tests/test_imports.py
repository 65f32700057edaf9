"""The core needs neither the server's packages nor gguf."""

import subprocess
import sys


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
    core = "jaxq.kernels, jaxq.models.language.decoder, jaxq.engine.engine, jaxq.cli.bench, jaxq.cli.doctor"
    program = f"import sys; sys.modules.update(dict.fromkeys({absent})); import {core}"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
