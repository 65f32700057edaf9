"""Random weights for a module of any size, made on the device and already packed."""

import dataclasses
import math
import tomllib
import zlib
from functools import partial
from importlib import resources
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxq.errors import JaxqError
from jaxq.formats.checkpoint import Spec, StoredTensor
from jaxq.kernels.packed import PackedWeight
from jaxq.models.layers import packable_layers
from jaxq.models.parameters import named_parameters
from jaxq.quantize.recipes import KEEP, Recipe
from jaxq.quantize.schemes import SCHEMES

PREFIX = "random:"


def named_config(name: str) -> dict[str, Any]:
    """The table of `configs/models/NAME.toml`. Its `kind` is `"language"` or `"image"`."""
    files = {f.name.removesuffix(".toml"): f for f in (resources.files("jaxq") / "configs/models").iterdir()}
    if name.lower() not in files:
        raise JaxqError(f"unknown model {PREFIX}{name}: choose from {', '.join(sorted(files))}")
    return tomllib.loads(files[name.lower()].read_text(encoding="utf-8"))


def random_tensors(module: nnx.Module, recipe: Recipe | None) -> dict[str, StoredTensor]:
    """A tensor for each parameter, of a size that keeps activations near one."""
    dense = {n: jax.ShapeDtypeStruct(p.shape, jnp.bfloat16) for n, p in named_parameters(module).items()}
    specs: dict[str, Spec] = dict(dense)
    for layer in packable_layers(module):
        if recipe and (scheme := recipe.scheme_of(layer)) != KEEP:
            name = f"{layer}.weight"
            specs[name] = SCHEMES[scheme].describe(dense[name]) or dense[name]
    return {name: StoredTensor(spec, partial(_make, name, spec), PREFIX) for name, spec in specs.items()}


def random_packed(seed: int, spec: PackedWeight) -> PackedWeight:
    leaves, structure = jax.tree.flatten(spec)
    return _packed(jnp.uint32(seed), tuple(leaves), structure)


def _make(name: str, spec: Any) -> Any:
    seed = zlib.crc32(name.encode())
    if isinstance(spec, PackedWeight):
        return random_packed(seed, spec)
    if spec.ndim <= 1:
        return jnp.full(spec.shape, 0 if name.endswith("bias") else 1, spec.dtype)
    return _dense(jnp.uint32(seed), spec)


@partial(jax.jit, static_argnums=1)
def _dense(seed: jax.Array, spec: jax.ShapeDtypeStruct) -> jax.Array:
    bound = (3 * spec.shape[0] / spec.size) ** 0.5
    return ((_uniform(seed, spec.shape) * 2 - 1) * bound).astype(spec.dtype)


@partial(jax.jit, static_argnums=(1, 2))
def _packed(seed: jax.Array, leaves: tuple[jax.ShapeDtypeStruct, ...], structure: Any) -> PackedWeight:
    spec = jax.tree.unflatten(structure, leaves)
    code, outer = spec.code, spec.scales if spec.super_scales is None else spec.super_scales
    codes = _words(seed, spec.codes.shape)
    if code.is_float:
        codes = codes & jnp.uint32(0xFEFEFEFE) | jnp.uint32(0x08080808)  # No NaN in either type.
    spread = 100 if code.is_float else code.step * ((4**code.bits - 1) / 12) ** 0.5
    scales = (_uniform(~seed, outer.shape) + 0.5) / (spread * spec.shape[1] ** 0.5)
    if code.kind == "centered":
        scales *= jnp.where(_words(seed + 1, scales.shape) & 1, 1, -1)  # The levels' mean is not zero.
    arrays = {"scales": scales, "biases": -scales * (2**code.bits - 1) / 2}
    if spec.super_scales is not None:
        steps = (_words(seed + 2, spec.scales.shape) & 15) + 1
        arrays = {f"super_{name}": array / 8 for name, array in arrays.items()} | dict.fromkeys(arrays, steps)
    typed = {
        name: a.astype(like.dtype) for name, a in arrays.items() if (like := getattr(spec, name)) is not None
    }
    return dataclasses.replace(spec, codes=codes, **typed)


def _uniform(seed: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return _words(seed, shape).astype(jnp.float32) / 2.0**32


def _words(seed: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """A hash of each index. `jax.random` takes many times longer on a CPU, and more memory."""
    words = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape) + seed
    for multiplier in (0x85EBCA6B, 0xC2B2AE35, 0x9E3779B1):
        words = (words ^ words >> 16) * jnp.uint32(multiplier)
    return words ^ words >> 16
