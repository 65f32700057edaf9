"""`jaxq plan` for the named models at full size. These are compilations, and nothing is run.

python -m benchmarks.plans [MODEL or CHIP...]
"""

import json
import subprocess
import sys

from benchmarks.rows import markdown
from jaxq.runtime.options import LoadOptions
from jaxq.sources import open_source

IMAGE_MODELS = ("canter", "flux1-dev", "qwen-image")
EIGHT_BITS = "--quantize int8 --attention int8"
CASES = [
    *(("bonsai-8b", target) for target in ("v5e-4", "v5e-16", "v6e-16", "h100", "h100-8")),
    *((f"{model} {EIGHT_BITS}", target) for model in IMAGE_MODELS for target in ("v6e-1", "h100")),
    *(("flux1-dev", target) for target in ("v6e-4", "v5e-16", "h100-4")),
    *(("qwen-image --quantize int8", target) for target in ("v6e-4", "v5e-16")),
    ("qwen-image", "v5e-1"),
]
HEADER = ["model", "target", "mesh", "fits", "weights, cache, temporaries (GB)", "weights / share", "kernels"]


def line(model: str, target: str) -> list[str]:
    command = [sys.executable, "-m", "jaxq", "plan", *f"random:{model}".split(), "--target", target, "--json"]
    plan = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    print(json.dumps(plan), file=sys.stderr)
    share = ""
    if "context" in plan["settings"]:
        whole = sum(t.nbytes for t in open_source(f"random:{model}", LoadOptions()).tensors.values())
        share = f"{plan['weight_bytes'] * int(plan['mesh'].removeprefix('tensor=')) / whole:.2f}"
    return [
        model,
        target,
        plan["mesh"],
        "yes" if plan["fits"] else f"no: try `{plan['suggestion']}`",
        ", ".join(f"{(plan[f'{part}_bytes'] or 0) / 1e9:.2f}" for part in ("weight", "cache", "temporary")),
        share,
        ", ".join(f"{operation}: {name}" for operation, name in plan["kernels"].items()),
    ]


if __name__ == "__main__":
    wanted = set(sys.argv[1:])
    chosen = [(m, t) for m, t in CASES if not wanted or wanted & {m.split()[0], t.partition("-")[0]}]
    print(markdown(HEADER, [line(*case) for case in chosen]))
