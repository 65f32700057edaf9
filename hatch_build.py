"""Compiles the CPU kernels when the package is built. If that fails, the package says why when it is used."""

import importlib.util
import os
import platform
import shlex
import subprocess
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

KERNELS = Path("jaxq/kernels")
DESTINATION = KERNELS / "native"
LIBRARY = "libjaxq.so"
FAILURE = "build-failure.txt"

# Without contraction the arithmetic is as written, and so the same for any number of tokens.
FLAGS = ["-std=c++17", "-O3", "-DNDEBUG", "-fPIC", "-pthread", "-fvisibility=hidden", "-ffp-contract=off"]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
ARM = {"neon_dotprod": ["-march=armv8.2-a+dotprod", "-DJAXQ_NEON_DOTPROD"]}
INSTRUCTION_SETS = {
    "x86_64": {"avx2": AVX2, "avx512": [*AVX2, "-mavx512f", "-mavx512bw"]},
    "aarch64": ARM,
    "arm64": ARM,
}


class NativeBuildHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix=".build-", dir=self.root)
        product = Path(self._scratch.name, LIBRARY)
        try:
            compile_library(
                Path(self.root, KERNELS), product, os.environ.get("CXX") or "c++", platform.machine()
            )
        except (OSError, subprocess.CalledProcessError) as error:
            reason = _first_error(error)
            self.app.display_warning(f"jaxq: building without the CPU kernels: {reason}")
            product = product.with_name(FAILURE)
            product.write_text(reason, encoding="utf-8")
        else:
            # It uses nothing of Python's, so it serves every version.
            system = sysconfig.get_platform().replace("universal2", platform.machine())
            build_data.update(pure_python=False, tag="py3-none-" + system.replace("-", "_").replace(".", "_"))
        if version == "editable":
            Path(self.root, DESTINATION, FAILURE if product.name == LIBRARY else LIBRARY).unlink(
                missing_ok=True
            )
            # A rename leaves the old library intact for processes that have it open.
            product.replace(Path(self.root, DESTINATION, product.name))
        else:
            build_data["force_include"][str(product)] = (DESTINATION / product.name).as_posix()

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()


def compile_library(kernels: Path, library: Path, command: str, machine: str) -> None:
    """Compiles every `native/*.cc`, a `kernels.cc` once for each instruction set, beside `library`."""
    jaxlib = importlib.util.find_spec("jaxlib")
    if jaxlib is None or jaxlib.origin is None:
        raise FileNotFoundError("jaxlib, which has XLA's headers, is not in the build environment")
    compiler = [*shlex.split(command), *FLAGS]
    includes = ["-I", str(kernels), "-isystem", str(Path(jaxlib.origin).parent / "include")]
    if _assembles(compiler, "{vex} vpdpbusd %ymm0, %ymm0, %ymm0", library.with_name("probe.o")):
        compiler.append("-DJAXQ_AVX2_VNNI")
    instruction_sets = {"portable": [], **INSTRUCTION_SETS.get(machine, {})}
    variants = [[f"-DJAXQ_KERNEL={name}_kernel", *flags] for name, flags in instruction_sets.items()]
    units = [
        [str(source), *flags]
        for source in sorted(kernels.glob("**/native/*.cc"))
        for flags in (variants if source.name == "kernels.cc" else [[]])
    ]

    def run(*arguments: str | Path) -> None:
        subprocess.run([*compiler, *arguments], check=True, capture_output=True, text=True, errors="replace")

    def compile_unit(index: int) -> Path:
        compiled = library.with_name(f"{index}.o")
        run("-c", *units[index], *includes, "-o", compiled)
        return compiled

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        run("-shared", *pool.map(compile_unit, range(len(units))), "-o", library)


def _assembles(compiler: list[str], instruction: str, scratch: Path) -> bool:
    """An old assembler should cost one instruction, not the whole library."""
    command = [*compiler, "-x", "assembler", "-c", "-", "-o", str(scratch)]
    return not subprocess.run(
        command, input=instruction.encode(), capture_output=True, check=False
    ).returncode


def _first_error(error: OSError | subprocess.CalledProcessError) -> str:
    if isinstance(error, OSError):
        return f"{error.filename} could not be run ({error.strerror})" if error.filename else str(error)
    errors = (line for line in error.stderr.splitlines() if "error" in line)
    return next(errors, f"{error.cmd[0]} exited with status {error.returncode}")
