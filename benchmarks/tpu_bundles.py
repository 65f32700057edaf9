"""The TPU compiler's bundle counts for v5e and v6e: estimates, never timings. No TPU is needed.

python -m benchmarks.tpu_bundles
"""

import subprocess
import sys
from pathlib import Path


def report() -> str:
    """Markdown tables. The compiler's environment must be set before JAX is imported, hence a process."""
    command = [sys.executable, "-m", "benchmarks.tpu_tables"]
    root = Path(__file__).parents[1]
    return subprocess.run(command, cwd=root, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


if __name__ == "__main__":
    print(report())
