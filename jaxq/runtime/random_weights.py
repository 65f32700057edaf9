"""Random weights for a module of any size, made on the device and already packed."""

import dataclasses
import math
import tomllib
import zlib
from collections.abc import Mapping
from functools import partial
from importlib import resources
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxq.errors import JaxqError
from jaxq.fields import Fields
from jaxq.formats.checkpoint import Spec, StoredTensor
from jaxq.formats.vision.checkpoint import TowerCheckpoint, towers_for
from jaxq.formats.vision.folder import read_config
from jaxq.kernels.weights import narrowing
from jaxq.kernels.weights.compact import COMPACT_FORMS
from jaxq.kernels.weights.packed import PackedWeight
from jaxq.models.language.config import DecoderConfig
from jaxq.models.layers.basic import packable_layers
from jaxq.models.parameters import named_parameters
from jaxq.quantize.recipes import Recipe
from jaxq.quantize.schemes import SCHEMES

PREFIX = "random:"

# For the lower of two levels of scale: the first of the stored values, how many, and the size that they mean.
_SMALL_SCALES = {"two-level": (1, 16, 8), "e8m0": (126, 3, 1), "e4m3": (0x30, 16, 1)}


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
    recipe = recipe and recipe.for_shapes({name: spec.shape for name, spec in dense.items()})
    for layer in packable_layers(module):
        if recipe and (scheme := recipe.scheme_of(layer)) in SCHEMES:
            name = f"{layer}.weight"
            specs[name] = SCHEMES[scheme].describe(dense[name]) or dense[name]
    return {name: StoredTensor(spec, partial(_make, name, spec), PREFIX) for name, spec in specs.items()}


def random_tower(source: str, table: Mapping[str, Any], decoder: DecoderConfig) -> TowerCheckpoint:
    """The tower that a named model's `vision_config` describes."""
    family = towers_for(decoder)[0]
    fields = Fields({**table, "model_type": family.decoders[decoder.model_type].model_type}, source)
    config = read_config(fields, family, decoder)
    return TowerCheckpoint(
        path=source,
        family=family,
        config=config,
        preprocessing=family.preprocessing(config),
        tensors=random_tensors(family.tower(config, jnp.float32), None),
    )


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
    code, columns = spec.code, spec.shape[1]
    arrays = {"codes": _words(seed, spec.codes.shape)}
    if code.is_float:
        arrays["codes"] = arrays["codes"] & jnp.uint32(0xBEBEBEBE) | jnp.uint32(0x08080808)  # All are finite.
    levels = code.level_table()[np.arange(2**code.bits) & 0xBE | 0x08 if code.is_float else slice(None)]
    outer = spec.scales if spec.super_scales is None else spec.super_scales
    scales = (_uniform(~seed, outer.shape) + 0.5) / (levels.std() * columns**0.5)
    if spec.biases is None and spec.zeros is None and levels.mean() != 0:
        scales *= jnp.where(_words(seed + 1, scales.shape) & 1, 1, -1)
    arrays |= {"scales": scales, "biases": -scales * levels.mean()}
    small = _words(seed + 2, spec.scales.shape)
    if spec.super_scales is not None:
        first, count, typical = _SMALL_SCALES[spec.scaling]
        arrays |= {f"super_{name}": arrays[name] / typical for name in ("scales", "biases")}
        arrays |= dict.fromkeys(("scales", "biases"), first + small % count)
    arrays["zeros"] = 2 ** (code.bits - 1) - (small & 1)
    arrays["order"] = jnp.argsort(_words(seed + 3, (columns,)))
    typed = {
        name: a.astype(like.dtype) for name, a in arrays.items() if (like := getattr(spec, name)) is not None
    }
    if spec.compact:
        typed |= _compact_arrays(seed, spec, typed)
    return dataclasses.replace(spec, **typed)


def _compact_arrays(seed: jax.Array, spec: PackedWeight, typed: Mapping[str, jax.Array]) -> dict[str, Any]:
    """Codes and small scales that the weight's compact form can hold."""
    assert spec.compact
    form, narrow = COMPACT_FORMS[spec.compact], narrowing.describe_narrow(spec)
    described = {name: getattr(narrow, name) for name in narrowing.narrowed_names(form)}
    bits = {name: _words(~seed - 1, like.shape[::-1]).astype(like.dtype) for name, like in described.items()}
    arrays = {name: array.T for name, array in narrowing.widen(bits, form, spec.shape[1]).items()}
    if "super_biases" in typed:
        # Its biases are never positive.
        arrays |= {"biases": -arrays["scales"], "super_biases": -typed["super_biases"]}
    elif "super_scales" in typed:
        # Its small scales have a range of their own, which the upper ones make up for.
        ratio = typed["scales"].mean() / jnp.abs(arrays["scales"]).mean()
        arrays["super_scales"] = (typed["super_scales"] * ratio).astype(typed["super_scales"].dtype)
    return arrays


def _uniform(seed: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return _words(seed, shape).astype(jnp.float32) / 2.0**32


def _words(seed: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """A hash of each index. `jax.random` takes many times longer on a CPU, and more memory."""
    words = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape) + seed
    for multiplier in (0x85EBCA6B, 0xC2B2AE35, 0x9E3779B1):
        words = (words ^ words >> 16) * jnp.uint32(multiplier)
    return words ^ words >> 16
