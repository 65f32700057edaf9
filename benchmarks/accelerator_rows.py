"""An accelerator's rows: kernels against XLA, cuDNN and PyTorch, and models against published figures.

Nothing is timed before its result is checked on the device. `interpreted` runs the same code on a CPU,
at small sizes, where the rates mean nothing. The targets are Hopper's, and other chips have none.
"""

import dataclasses
import functools
import importlib.util
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas import tpu as pltpu

from benchmarks.rows import Row, alternate
from jaxq.engine.speed import measure_speed
from jaxq.kernels import PackedWeight, attention, quantized_matmul
from jaxq.kernels.attention import Precision
from jaxq.kernels.backends import dispatch
from jaxq.kernels.fused_attention import fused_attention
from jaxq.kernels.fused_attention.rotary import Rotary
from jaxq.kernels.fused_matmul import fused_matmuls
from jaxq.kernels.fused_matmul.fusion import Fusion
from jaxq.kernels.matmul import Activations, arrange
from jaxq.kernels.norm import Norm
from jaxq.kernels.paged_attention import PAGE_SIZE, PagedCache, Sequences
from jaxq.models.parameters import named_parameters
from jaxq.quantize.recipes import KEEP, Recipe
from jaxq.quantize.schemes import SCHEMES
from jaxq.runtime import memory
from jaxq.runtime.options import LoadOptions
from jaxq.runtime.random_weights import random_packed
from jaxq.runtime.self_check.isolation import Work

Shapes = Sequence[tuple[int, int]]

# Bonsai-8B's q, k, v, o, gate, up and down, and its output layer.
_BLOCK = [(4096, 4096), (1024, 4096), (1024, 4096), (4096, 4096), (12288, 4096), (12288, 4096), (4096, 12288)]
# Decoding joins q, k and v, and gate and up. Here both sides get them as single matrices.
_JOINED_BLOCK = [(6144, 4096), (4096, 4096), (24576, 4096), (4096, 12288)]
_OUTPUT = [(151_669, 4096)]
_TEST_DATA = Path(__file__).parents[1] / "tests" / "data"

# Relative L2 errors. Whole models add up the rounding of every layer; a wrong kernel is off by about 1.
_BOUNDS = {None: 0.01, "int8": 0.02, "fp8": 0.07, "layer": 0.03, "decoder": 0.1, "denoiser": 0.25}


@dataclass(frozen=True)
class Effort:
    tiny: bool
    repeats: int  # Turns that each side takes. The median counts.
    calls: int  # Calls in flight in one turn.
    rounds: int  # Passes over the weights in one call, where a pass is shorter than Python's dispatch.
    cold_bytes: int  # Weights in one pass: four times the L2 cache.
    matrix_side: int  # Of the product and the copy that measure the card's limits.


_FULL = Effort(tiny=False, repeats=7, calls=8, rounds=15, cold_bytes=200 * 2**20, matrix_side=8192)
_TINY = Effort(tiny=True, repeats=1, calls=1, rounds=1, cold_bytes=1, matrix_side=64)

# Gives the fields of a row that it has measured.
Measure = Callable[[Effort], dict[str, Any]]


class Case(NamedTuple):
    """On a device with less than `memory` bytes, the row is left out."""

    row: Row
    measure: Measure
    memory: float = 0


def _matmul(
    scheme: str, shapes: Shapes, tokens: int, activations: Activations | None, effort: Effort
) -> dict[str, Any]:
    if effort.tiny:
        shapes, tokens = [(64, 128)], min(tokens, 8)
    specs: list[Any] = [SCHEMES[scheme].describe(jax.ShapeDtypeStruct(s, jnp.bfloat16)) for s in shapes]
    rounds = effort.rounds if tokens == 1 else 1
    if tokens == 1:
        specs *= math.ceil(effort.cold_bytes / sum(spec.nbytes for spec in specs))
    weights = [random_packed(seed, spec) for seed, spec in enumerate(specs)]
    xs = {columns: _normal(columns, (tokens, columns)) for _, columns in shapes}
    expected = [_exact_product(xs[weight.shape[1]], weight) for weight in weights]

    kernel = dispatch.target_chip().platform
    product = partial(quantized_matmul, activations=activations, implementation=kernel)
    sides = [partial(passes(product, rounds), xs, [arrange(w, activations, kernel) for w in weights])]
    if scheme != "int4":
        dense = [_unpack(weight, jnp.bfloat16) for weight in weights]
        sides.append(partial(passes(partial(jnp.einsum, "ti,oi->to"), rounds), xs, dense))
    for name, side in zip(("jaxq", "XLA"), sides, strict=False):
        _check(name, side(), expected, _BOUNDS[activations])
    if scheme == "int4" and jax.default_backend() == "gpu" and importlib.util.find_spec("torch"):
        from benchmarks.peers.torch_int4_peer import Peer

        peer = Peer(xs, weights, rounds)
        _check("PyTorch", peer.products(), expected, _BOUNDS[activations])
        sides.append(peer.replay)

    own, *others = (seconds / rounds for seconds in _seconds(sides, effort))
    operations = 2 * tokens * sum(math.prod(spec.shape) for spec in specs)
    read = sum(spec.nbytes for spec in specs)
    share = _of_bandwidth(read / own, effort) if tokens == 1 else _of_matrix_rate(operations / own, effort)
    return {
        "jaxq": operations / own / 1e12,
        "peer": operations / others[0] / 1e12 if others else None,
    } | share


def passes(product: Callable[[jax.Array, Any], jax.Array], rounds: int) -> Callable[..., list[jax.Array]]:
    """A program that multiplies by every weight, an odd number of `rounds`. `xs` has an input a width."""

    def products(xs: dict[int, jax.Array], weights: list[Any]) -> list[jax.Array]:
        # The barrier keeps XLA from merging the products that share an input.
        return [product(*jax.lax.optimization_barrier((xs[w.shape[1]], w))) for w in weights]

    def run(xs: dict[int, jax.Array], weights: list[Any]) -> list[jax.Array]:
        # The inputs change sign, so that no product can be moved out of the loop.
        def one_round(_: Any, state: Any) -> Any:
            return jax.tree.map(jnp.negative, state[0]), products(state[0], weights)

        blank = [jnp.zeros((len(xs[w.shape[1]]), w.shape[0]), jnp.bfloat16) for w in weights]
        return jax.lax.fori_loop(0, rounds, one_round, (xs, blank))[1]

    return jax.jit(products if rounds == 1 else run)


def _attention(tokens: int, precision: Precision, effort: Effort) -> dict[str, Any]:
    shape = (1, 64, 1, 64) if effort.tiny else (1, tokens, 24, 128)
    operands = [_normal(seed, shape) for seed in range(3)]
    ours = jax.jit(partial(attention, precision=precision, implementation=dispatch.target_chip().platform))
    if jax.default_backend() == "gpu":
        theirs = jax.jit(partial(jax.nn.dot_product_attention, implementation="cudnn"))
    else:
        theirs = jax.jit(partial(attention, precision="float", implementation="xla" if effort.tiny else None))
    sides = [partial(function, *operands) for function in (ours, theirs)]
    expected = attention(*(x.astype(jnp.float32) for x in operands), precision="float", implementation="xla")
    _check("jaxq", [sides[0]()], [expected], _BOUNDS[precision])
    _check("the peer", [sides[1]()], [expected], _BOUNDS[None])
    own, peer = (4 * shape[1] * math.prod(shape) / seconds for seconds in _seconds(sides, effort))
    return {"jaxq": own / 1e12, "peer": peer / 1e12} | _of_matrix_rate(own, effort)


def _fused_projections(scheme: str, effort: Effort) -> dict[str, Any]:
    """A block's matmuls with their norms, gate and residuals, on the engine's smallest step: two rows."""
    shapes = [(128, 128)] * len(_BLOCK) if effort.tiny else _BLOCK
    specs: list[Any] = [SCHEMES[scheme].describe(jax.ShapeDtypeStruct(s, jnp.bfloat16)) for s in shapes]
    read, (_, width) = sum(spec.nbytes for spec in specs), shapes[0]
    blocks = [
        [arrange(random_packed(copy * len(specs) + index, spec)) for index, spec in enumerate(specs)]
        for copy in range(math.ceil(effort.cold_bytes / read))
    ]
    norm = Norm(_normal(1, (width,)), 1e-6)

    def block(x: jax.Array, weights: list[PackedWeight]) -> jax.Array:
        q, _, _ = fused_matmuls(x, weights[:3], Fusion((None,) * 3, norm))
        [x] = fused_matmuls(q, weights[3:4], Fusion((x,)))
        [inner] = fused_matmuls(x, weights[4:6], Fusion((None, None), norm, "silu"))
        return fused_matmuls(inner, weights[6:], Fusion((x,)))[0]

    own, peer = _fused_and_not("fused_matmul", block, _normal(0, (2, width)), blocks, effort)
    return {"jaxq": 1 / own, "peer": 1 / peer} | _of_bandwidth(read / own, effort)


def _fused_attention(effort: Effort) -> dict[str, Any]:
    """Bonsai-8B's, for one stream. Each layer reads the same cache, which therefore stays in the L2 cache."""
    (heads, kv_heads, width), context = ((2, 1, 64), PAGE_SIZE) if effort.tiny else ((32, 8, 128), 2048)
    pages = context // PAGE_SIZE
    cache = PagedCache.empty(pages, PAGE_SIZE, kv_heads, width, jnp.bfloat16)
    cache = dataclasses.replace(cache, keys=_normal(0, cache.keys.shape), values=_normal(1, cache.keys.shape))
    sequences = Sequences(jnp.arange(pages)[None], jnp.array([context - 1]), jnp.array([1]), decoding=True)
    angles, norm = _normal(2, (1, 1, width // 2)).astype(jnp.float32), Norm(_normal(3, (width,)), 1e-6)
    rotary = Rotary(jnp.cos(angles), jnp.sin(angles), norm, norm)

    def layer(state: tuple[jax.Array, PagedCache], new: jax.Array) -> tuple[jax.Array, PagedCache]:
        return fused_attention(state[0], new, new, rotary, state[1], sequences)

    news = [_normal(seed, (1, 1, kv_heads, width)) for seed in range(1 if effort.tiny else 8)]
    own, peer = _fused_and_not(
        "fused_attention", layer, (_normal(4, (1, 1, heads, width)), cache), news, effort
    )
    return {"jaxq": 1 / own, "peer": 1 / peer} | _of_bandwidth(2 * cache.keys.nbytes / own, effort)


def _fused_and_not(
    operation: str, layer: Callable[[Any, Any], Any], state: Any, layers: list[Any], effort: Effort
) -> list[float]:
    """The seconds for one `state = layer(state, each)`, with `operation`'s kernel and with the plain ones."""

    def run(off: frozenset[str], rounds: int, state: Any, layers: list[Any]) -> jax.Array:
        with dispatch.without_kernels(off):
            last = jax.lax.fori_loop(
                0, rounds, lambda _, state: functools.reduce(layer, layers, state), state
            )
        return jax.tree.leaves(last)[0]

    if not any(
        name.startswith(operation) for name, _ in dispatch.kernels_of(lambda: layer(state, layers[0]))
    ):
        raise NotImplementedError(f"{operation} has no such kernel")
    sides = [
        partial(jax.jit(run, static_argnums=(0, 1)), off) for off in (frozenset(), frozenset({operation}))
    ]
    ours, theirs = (side(1, state, layers[:1]) for side in sides)
    _check("jaxq", [ours], [theirs.astype(jnp.float32)], _BOUNDS["layer"])
    timed = [partial(side, effort.rounds, state, layers) for side in sides]
    jax.block_until_ready([side() for side in timed])
    return [seconds / effort.rounds / len(layers) for seconds in _seconds(timed, effort)]


def _decode(streams: int, effort: Effort) -> dict[str, Any]:
    """From an empty context, through the engine and with sampling."""
    streams = min(streams, 2) if effort.tiny else streams
    source = _TEST_DATA / "one-bit-tiny" / "mlx" if effort.tiny else "random:bonsai-8b"
    model = _load(source, LoadOptions(dtype="bfloat16", context=64 if effort.tiny else 1024))
    # A chunk of a prompt, and then one token, which takes the decoding step's program.
    ids = np.random.default_rng(0).integers(model.module.config.vocab_size, size=1 if effort.tiny else 513)
    with _on_the_reference():
        expected = model.module(ids[None])[0]
    logits = model.logits(ids)
    _check("jaxq", [logits, logits[-1]], [expected, expected[-1]], _BOUNDS["decoder"])

    def rate() -> list[float]:
        return [measure_speed(model.engine, 1, 3 if effort.tiny else 129, streams).decode_tokens_per_s]

    # The first turn compiles the sampler. The median leaves it out.
    [[own]] = alternate([rate], effort.repeats)
    weights = named_parameters(model.module)
    read = sum(weight.nbytes for name, weight in weights.items() if "embed_tokens" not in name)
    return {"jaxq": own} | _of_bandwidth(own / streams * read, effort)


def _flux_step(precision: Precision, effort: Effort) -> dict[str, Any]:
    """Weights, activations and attention all take `precision`."""
    recipe = Recipe(precision, default=precision, layers=(("text_encoder*", KEEP),), activations=precision)
    source, side = (_TEST_DATA / "flux-tiny", 32) if effort.tiny else ("random:flux1-dev", 1024)
    model = _load(source, LoadOptions(recipe=recipe, dtype="bfloat16", attention=precision))
    text_tokens, latent_side = 4 if effort.tiny else 512, side // 8
    noise = np.float32(_normal(0, (1, model.module.vae.latent_channels, latent_side, latent_side)))
    sample = partial(model.generate, "A kite", noise=noise, max_sequence_length=text_tokens, output="latent")
    with _on_the_reference():
        expected = sample(steps=1) - noise
    _check("jaxq", [sample(steps=1) - noise], [expected], _BOUNDS["denoiser"])

    ends: list[float] = []
    sample(steps=2 if effort.tiny else 28, on_step=lambda _: ends.append(time.perf_counter()))
    own, config = 1 / np.diff(ends).mean(), model.module.transformer.config
    # In each block a token meets 12 squares of the width, and every other token twice.
    tokens, blocks = latent_side**2 // 4 + text_tokens, config.num_layers + config.num_single_layers
    operations = 2 * blocks * tokens * config.width * (12 * config.width + 2 * tokens)
    return {"jaxq": float(own)} | _of_matrix_rate(own * operations, effort)


def _load(source: Path | str, options: LoadOptions) -> Any:
    # Imported here, so that the kernels' rows need none of the formats' packages.
    from jaxq.sources import load_opened, open_source

    model = load_opened(open_source(source, options), options)
    if failed := dispatch.without_kernels.value:
        raise RuntimeError(f"{sorted(failed)} failed the check at load: see what `jaxq doctor` prints")
    return model


def _on_the_reference() -> Any:
    return dispatch.without_kernels(frozenset({"matmul", "attention", "paged_attention", "fused_attention"}))


def _check(name: str, results: Sequence[Any], expected: Sequence[Any], bound: float) -> None:
    error = np.max([_error(got, want) for got, want in zip(results, expected, strict=True)])
    if not error <= bound:
        raise RuntimeError(f"{name} is wrong, with a relative error of {error:.1e} where {bound} is allowed")


@jax.jit
def _error(got: jax.Array, want: jax.Array) -> jax.Array:
    return jnp.linalg.norm((got.astype(jnp.float32) - want).ravel()) / jnp.linalg.norm(want.ravel())


@jax.jit
def _exact_product(x: jax.Array, weight: PackedWeight) -> jax.Array:
    return jnp.einsum("ti,oi->to", x.astype(jnp.float32), weight.unpack(), precision="highest")


_unpack = jax.jit(PackedWeight.unpack, static_argnums=1)


def _normal(seed: int, shape: tuple[int, ...]) -> jax.Array:
    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape, np.float32).astype(jnp.bfloat16))


def _seconds(sides: Sequence[Callable[[], Any]], effort: Effort) -> list[float]:
    """For one call of each side, which has run before."""

    def turn(side: Callable[[], Any]) -> list[float]:
        start = time.perf_counter()
        for _ in range(effort.calls):
            result = side()
        jax.block_until_ready(result)
        return [(time.perf_counter() - start) / effort.calls]

    return [seconds for [seconds] in alternate([partial(turn, side) for side in sides], effort.repeats)]


@functools.cache
def _limits(effort: Effort) -> tuple[float, float]:
    """Bytes read and written in a second, and operations on bfloat16 matrices."""
    square = _normal(0, (effort.matrix_side,) * 2)
    large = jnp.tile(square, (16, 1))
    sides = [partial(jnp.negative, large), partial(jnp.matmul, square, square)]
    jax.block_until_ready([side() for side in sides])
    copy, product = _seconds(sides, effort)
    return 2 * large.nbytes / copy, 2 * len(square) ** 3 / product


def _of_bandwidth(rate: float, effort: Effort) -> dict[str, Any]:
    limit, _ = _limits(effort)
    return {"share": rate / limit, "limit": f"{limit / 1e12:.2f} TB/s"}


def _of_matrix_rate(rate: float, effort: Effort) -> dict[str, Any]:
    _, limit = _limits(effort)
    return {"share": rate / limit, "limit": f"{limit / 1e12:.0f} TFLOP/s (bfloat16)"}


def measure(case: Case) -> Iterator[Row]:
    """The measured row. A wrong result raises."""
    effort, chip = _TINY if dispatch.assume_device.value else _FULL, dispatch.target_chip()
    row = case.row if chip.has("wgmma") else dataclasses.replace(case.row, target=None)
    if not effort.tiny and memory.free_bytes(None) < case.memory:
        yield dataclasses.replace(row, note=f"needs {case.memory / 1e9:.0f} GB")
        return
    try:
        yield dataclasses.replace(row, **case.measure(effort))
    except NotImplementedError as error:
        if "no such kernel" not in str(error):
            raise
        yield dataclasses.replace(row, note="no kernel for this chip")


def interpreted(chip: str, work: Work, item: Any) -> Iterator[Any]:
    """`work(item)` with `chip`'s kernels, in Pallas's interpreter."""
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_disable_most_optimizations", True)
    with dispatch.assume_device(chip):
        on_tpu = dispatch.target_chip().has("tpu")
        with pltpu.force_tpu_interpret_mode() if on_tpu else plgpu.force_gpu_interpret_mode():
            yield from work(item)


def _kernel_row(name: str, peer_name: str, target: float) -> Row:
    return Row(name=name, unit="TFLOP/s", peer_name=peer_name, target=target)


def _matmul_case(
    name: str, target: float, scheme: str, shapes: Shapes, tokens: int, activations: Activations | None = None
) -> Case:
    row = _kernel_row(f"{scheme} matmul, {name}", "PyTorch int4" if scheme == "int4" else "XLA bf16", target)
    return Case(row, partial(_matmul, scheme, shapes, tokens, activations))


def _attention_case(tokens: int, precision: Precision, target: float) -> Case:
    row = _kernel_row(f"{precision} attention, {tokens:,} tokens", "cuDNN or splash, bf16", target)
    return Case(row, partial(_attention, tokens, precision))


def _fused_case(name: str, measure: Measure) -> Case:
    return Case(Row(name=f"fused {name}", unit="layers/s", peer_name="jaxq, unfused", target=1), measure)


def _published_row(name: str, unit: str, peer_name: str, peer: float, goal: float) -> Row:
    return Row(name=name, unit=unit, peer_name=peer_name, peer=peer, target=round(goal / peer, 3))


def _flux_case(precision: Precision) -> Case:
    row = _published_row(
        f"FLUX.1-dev at 1024², {precision}", "steps/s", "SGLang, published", 1 / 0.13, 1 / 0.11
    )
    return Case(row, partial(_flux_step, precision), memory=26e9)


GROUPS = {
    "matmul": [
        _matmul_case("one token, a block", 5, "1bit", _JOINED_BLOCK, 1),
        _matmul_case("one token, output layer", 5, "1bit", _OUTPUT, 1),
        _matmul_case("4,096 tokens", 1, "1bit", _BLOCK, 4096),
        _matmul_case("4,096 tokens", 1, "int8", _BLOCK, 4096),
        _matmul_case("4,096 int8 tokens", 1, "int8", _BLOCK, 4096, "int8"),
    ],
    "int4": [_matmul_case("one token, a block", 1, "int4", _JOINED_BLOCK, 1)],
    "attention": [
        _attention_case(tokens, precision, target)
        for precision, target in (("int8", 1), ("fp8", 1.2))
        for tokens in (4608, 16384)
    ],
    "fused": [
        *(_fused_case(f"{name} matmuls", partial(_fused_projections, name)) for name in ("1bit", "int4")),
        _fused_case("attention, 2,048 keys", _fused_attention),
    ],
    "decode": [
        Case(
            _published_row("Bonsai-8B decode", "tokens/s", "llama.cpp on an RTX 5090, published", 373, 600),
            partial(_decode, 1),
        ),
        Case(Row(name="Bonsai-8B decode, 256 streams", unit="tokens/s", peer_name=""), partial(_decode, 256)),
    ],
    "flux-int8": [_flux_case("int8")],
    "flux-fp8": [_flux_case("fp8")],
}
