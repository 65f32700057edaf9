"""ik_llama.cpp, through its `llama-bench`, which `IK_LLAMA_BENCH` names."""

import json
import os
import subprocess
from pathlib import Path

from jaxq.kernels.backends.native.threads import thread_count

VARIABLE = "IK_LLAMA_BENCH"

# Its repacked weights come from `malloc`. This has glibc ask for huge pages, as jaxq does for its own.
_HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


def speed(path: Path, prompt_tokens: int, new_tokens: int) -> tuple[float, float]:
    """Prefill, and decoding after that prompt, in tokens a second. It does not sample.

    Each is the second of two runs, since its own warm-up is of one token.
    """
    flags = {"-m": path, "-t": thread_count(), "-rtr": 1, "-fa": 1, "-r": 2, "-o": "json"}
    flags |= {"-p": prompt_tokens, "-n": 0, "-gp": f"{prompt_tokens},{new_tokens}"}
    command = [os.environ[VARIABLE], *(str(word) for flag in flags.items() for word in flag)]
    environment = _HUGE_PAGES | dict(os.environ)
    printed = subprocess.run(command, capture_output=True, text=True, check=True, env=environment).stdout
    prefill, decode = json.loads(printed[printed.index("[") :])
    return prefill["samples_ts"][-1], decode["samples_ts"][-1]
