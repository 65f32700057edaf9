"""ik_llama.cpp, through its `llama-bench`, which `IK_LLAMA_BENCH` names."""

import json
import os
import subprocess
from pathlib import Path

from jaxq.kernels.backends.native.threads import thread_count

VARIABLE = "IK_LLAMA_BENCH"

# Its repacked weights come from `malloc`. This has glibc ask for huge pages, as jaxq does for its own.
_HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
# Past this, attention takes most of the time, and trying more flags would take minutes.
_LONG_PROMPT = 2048


class IkPeer:
    """Its best flags differ by model and phase. The first turn tries two sets, and keeps the faster."""

    def __init__(self, path: Path, prompt_tokens: int, new_tokens: int) -> None:
        self._path = path
        prefill, decode = f"-p {prompt_tokens} -n 0", f"-p 0 -n 0 -gp {prompt_tokens},{new_tokens}"
        self._phases = [
            [f"{prefill} -rtr 1 -fa 1", f"{prefill} -rtr 0 -fa 1"],
            [f"{decode} -rtr 1 -fa 1", f"{decode} -rtr 1 -fa 0"],
        ]
        if prompt_tokens > _LONG_PROMPT:
            self._phases = [choices[:1] for choices in self._phases]

    def speed(self) -> list[float]:
        """Prefill, and decoding after that prompt, in tokens a second. It does not sample."""
        best = [max((self._rate(flags), flags) for flags in choices) for choices in self._phases]
        self._phases = [[flags] for _, flags in best]
        return [rate for rate, _ in best]

    def _rate(self, flags: str) -> float:
        """That of the second of two runs, since its own warm-up is of one token."""
        command = [os.environ[VARIABLE], "-m", str(self._path), *flags.split()]
        command += ["-t", str(thread_count()), "-r", "2", "-o", "json"]
        environment = _HUGE_PAGES | dict(os.environ)
        printed = subprocess.run(command, capture_output=True, text=True, check=True, env=environment).stdout
        [result] = json.loads(printed[printed.index("[") :])
        return result["samples_ts"][-1]
