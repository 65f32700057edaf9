"""stable-diffusion.cpp, through its `sd-cli`, which `SD_CLI` names. The peak of memory is Linux's."""

import os
import re
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from jaxq.kernels.backends.native.threads import thread_count

VARIABLE = "SD_CLI"
# Given no T5, it attends to so many tokens of zeros.
TEXT_TOKENS = 256


def steps(clip: Path, transformer: Path, vae: Path, side: int, count: int) -> tuple[list[float], int]:
    """Each step's seconds, and the peak of resident memory. It is stopped before it decodes."""
    flags = ["--steps", count, "--diffusion-fa"]
    printed, peak = _run(clip, transformer, vae, side, flags, until="sampling completed")
    # The bar of progress gives each step's own time, or its rate if it is under a second.
    times = re.findall(rf"\d+/{count} - ([\d.]+)(s/it|it/s)", printed)
    return [float(value) if unit == "s/it" else 1 / float(value) for value, unit in times], peak


def decodings(clip: Path, transformer: Path, vae: Path, side: int, count: int, direct: bool) -> list[float]:
    """Each picture's seconds in the autoencoder, with its direct convolution or with its default one."""
    flags = ["--steps", 1, "--batch-count", count, "--fa", *["--vae-conv-direct"] * direct]
    printed, _ = _run(clip, transformer, vae, side, flags, until=f"latent {count} decoded")
    return [float(seconds) for seconds in re.findall(r"decoded, taking ([\d.]+)s", printed)]


def peak_bytes(process: int | str = "self") -> int:
    """Unlike `getrusage`, this leaves out what the parent held when it started the process."""
    status = Path(f"/proc/{process}/status").read_text(encoding="utf-8")
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


def _run(
    clip: Path, transformer: Path, vae: Path, side: int, flags: Sequence[object], until: str
) -> tuple[str, int]:
    command = [os.environ[VARIABLE], "--diffusion-model", transformer, "--vae", vae, "--clip_l", clip]
    command += ["--width", side, "--height", side, "--cfg-scale", 1, "--sampling-method", "euler"]
    command += ["--prompt", "cat", "--threads", thread_count(), *flags]
    printed = ""
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(
            list(map(str, command)), cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ) as process,
    ):
        for line in process.stdout or ():
            printed += line
            if until in line:
                peak = peak_bytes(process.pid)
                process.kill()
                return printed, peak
    raise RuntimeError(f"sd-cli ended early:\n{printed}")
