"""Counts the machine instructions in a GPU kernel's loop.

NVIDIA's disassembler has a folder of its own, since Mosaic would otherwise run it for every kernel.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

_DISASSEMBLER = Path(sys.prefix, "nvdisasm")
_LINE = re.compile(r"^(\.L_x_\d+):|/\*[0-9a-f]{4,}\*/\s+(?:@\S+ )?(.*);", re.MULTILINE)
# Either instruction has each of four warps multiply 16 rows by 16 columns.
_WEIGHTS_OF_A_PRODUCT = 4 * 16 * 16


def instructions_for(weights, ptx):
    """How many a thread runs for so many `weights` of its block, in the one loop with 16-bit products."""
    [loop] = [body for body in _loops(_disassembled(ptx)) if _products(body)]
    return len(loop) * weights / (_products(loop) * _WEIGHTS_OF_A_PRODUCT)


def _products(instructions):
    return sum(each.startswith(("HMMA.16816", "HGMMA.64x8x16")) for each in instructions)


def _loops(listing):
    instructions, labels = [], {}
    for label, instruction in _LINE.findall(listing):
        if label:
            labels[label] = len(instructions)
            continue
        instructions.append(instruction)
        if (target := re.match(r"BRA .*(\.L_x_\d+)", instruction)) and target[1] in labels:
            yield instructions[labels[target[1]] :]


def _disassembled(ptx):
    if not _DISASSEMBLER.exists():
        pytest.skip(f"run: pip install --no-deps --target {_DISASSEMBLER} nvidia-cuda-nvdisasm")
    [nvdisasm] = _DISASSEMBLER.glob("nvidia/*/bin/nvdisasm")
    [ptxas] = Path(pytest.importorskip("nvidia").__path__[0]).glob("*/bin/ptxas")
    with tempfile.TemporaryDirectory() as folder:
        source, binary = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(ptx)
        card = re.search(r"\.target (sm_\w+)", ptx)[1]
        subprocess.run([ptxas, "-O3", "-arch", card, source, "-o", binary], check=True, capture_output=True)
        return subprocess.run([nvdisasm, "-c", binary], check=True, capture_output=True, text=True).stdout
