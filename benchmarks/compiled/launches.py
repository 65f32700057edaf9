"""The dispatches, uploads and kernel launches of a decoding step, compiled for a GPU that need not be here.

python -m benchmarks.launches [--model random:bonsai-8b] [--target h100] [--streams 1] [--samplers greedy ...]
    [--quantize q4_k_m] [--kv-cache int8] [--lora-rank 16]

A launch is a fusion, a custom call, a copy or a sort in the compiled program. A loop's body counts once for
each turn, and a conditional counts as its longest branch. Spills are those of the Pallas kernels.
"""

import argparse
import os
import re
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks.rows import markdown
from jaxq.engine.runner.buckets import round_up
from jaxq.engine.runner.dry_run import abstract_results, dry_run
from jaxq.engine.runner.step import blank_step
from jaxq.engine.sampling.sampler import ACCELERATOR_SAMPLERS
from jaxq.models.language.adapters import AdapterStack, linear_shapes, with_adapters
from jaxq.models.language.decoder import Decoder
from jaxq.plan import targets
from jaxq.runtime import weights
from jaxq.runtime.options import LoadOptions
from jaxq.runtime.placement import bytes_per_device, description
from jaxq.sources import open_source
from jaxq.text.loading import default_mesh, plan_alone, prepare

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_OPERATION = re.compile(r" = .*? ([a-z][a-z-]*)\(")
_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all", "add-dependency"}


def count_launches(text: str) -> Counter[str]:
    """By operation. Whatever is not known to be free counts."""
    bodies = {"" if entry else name: body for entry, name, body in _COMPUTATION.findall(text)}

    def count(name: str) -> Counter[str]:
        launches = Counter[str]()
        for line in bodies[name].splitlines():
            operation = _OPERATION.search(line)[1]
            called = [word for word in re.findall(r"%([\w.\-]+)", line.partition(" = ")[2]) if word in bodies]
            if operation == "while":
                turns = int(re.search(r'"known_trip_count":\{"n":"(\d+)"', line)[1])
                launches.update(
                    {key: turns * n for key, n in count(re.search(r"body=%([\w.\-]+)", line)[1]).items()}
                )
            elif operation in ("call", "conditional"):
                launches += max(map(count, called), key=Counter.total)
            elif operation not in _FREE and not operation.endswith("-done"):
                launches[operation] += 1
        return launches

    return count("")


def with_lora(module: Decoder, rank: int, options: LoadOptions) -> Decoder:
    """One adapter on every linear layer of the blocks."""

    def factor(*shape: int) -> Any:
        return description(jax.ShapeDtypeStruct((1, *shape), np.float32), options)

    shapes = {name: shape for name, shape in linear_shapes(module).items() if ".layers." in name}
    stacks = {
        name: AdapterStack(factor(rank, width), factor(rows, rank)) for name, (rows, width) in shapes.items()
    }
    return with_adapters(module, stacks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="random:bonsai-8b")
    parser.add_argument("--target", default="h100")
    parser.add_argument("--streams", type=int, default=1)
    parser.add_argument("--samplers", nargs="+", default=ACCELERATOR_SAMPLERS)
    parser.add_argument("--quantize")
    parser.add_argument("--kv-cache")
    parser.add_argument("--lora-rank", type=int)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(MOSAIC_GPU_DUMP_TO=folder, MOSAIC_GPU_DUMP_PTXAS="1")
        print(markdown(["sampler", "dispatches", "uploads", "launches", "of which"], measure(arguments)))
        reports = "".join(map(Path.read_text, Path(folder).glob("*.ptxas")))
    spills = [int(size) for size in re.findall(r"(\d+) bytes spill stores", reports)]
    print(f"{sum(map(bool, spills))} of {len(spills)} kernels spill.")


def measure(arguments: argparse.Namespace) -> list[list[Any]]:
    targets.leave_accelerators_alone()
    target, lines, calls = targets.find_target(arguments.target), [], []

    def launch(program: Any, *inputs: Any, **static: Any) -> Any:
        compiled = program.lower(*inputs, **static).compile()
        calls.append((sum(isinstance(one, np.ndarray) for one in inputs), count_launches(compiled.as_text())))
        return abstract_results(compiled)

    with target.compiling():
        options = LoadOptions.parse(arguments.quantize, kv_cache=arguments.kv_cache)
        options = options.on_devices(default_mesh, target.devices)
        module, tensors = prepare(open_source(arguments.model, options), options)
        weights.describe(module, tensors, options)
        plan = plan_alone(module, options, target.memory - bytes_per_device(module), arguments.model)
        if arguments.lora_rank:
            module = with_lora(module, arguments.lora_rank, options)
    rows = round_up(arguments.streams, plan.buckets.rows)
    for sampler in arguments.samplers:
        step = blank_step(plan, rows, rows, decoding=True)._replace(sampler=sampler)
        with target.compiling(options.mesh):
            dry_run(module, plan, [step], launch)
        launches = sum((own for _, own in calls), Counter[str]())
        lines.append(
            [sampler, len(calls), sum(uploads for uploads, _ in calls), launches.total(), dict(launches)]
        )
        calls.clear()
    return lines


if __name__ == "__main__":
    main()
