"""The arguments of `jaxq.load`, checked."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxq.errors import JaxqError
from jaxq.kernels import dispatch
from jaxq.kernels.attention import Precision
from jaxq.kernels.matmul import Activations
from jaxq.quantize.recipes import Recipe, read_recipe
from jaxq.runtime.meshes import MeshArgument, MeshRequest, build_mesh, parse_mesh


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    recipe: Recipe | None = None
    dtype: str | None = None
    attention: Precision = "float"
    attention_scales: Path | None = None
    kv_cache: str = "float"
    context: int | None = None
    mesh_request: MeshRequest | None = None
    mesh: Mesh | None = None  # Set by `on_devices`, once the kind of model is known.

    @classmethod
    def parse(
        cls,
        quantize: str | os.PathLike[str] | None = None,
        dtype: DTypeLike | None = None,
        attention: str | None = None,
        attention_scales: str | os.PathLike[str] | None = None,
        kv_cache: str | None = None,
        context: int | None = None,
        mesh: MeshArgument | None = None,
    ) -> "LoadOptions":
        if context is not None and (not isinstance(context, int) or context < 2):
            raise JaxqError(f"context is {context!r}: give a number of tokens, at least 2")
        dtype = dtype if dtype is None or isinstance(dtype, str) else jnp.dtype(dtype).name
        return cls(
            recipe=None if quantize is None else read_recipe(quantize),
            dtype=_choice("dtype", dtype, ("float32", "bfloat16")),
            attention=_choice("attention", attention, get_args(Precision)) or "float",
            attention_scales=None if attention_scales is None else Path(attention_scales).expanduser(),
            kv_cache=_choice("kv_cache", kv_cache, ("float", "int8")) or "float",
            context=context,
            mesh_request=None if mesh is None else parse_mesh(mesh),
        )

    def on_devices(
        self, default: Callable[[int], Mapping[str, int]], devices: Sequence[Any] | None = None
    ) -> "LoadOptions":
        """These options with their `mesh`. `default` gives a model's own sizes for a number of devices.

        There is none on one device, and a host's CPU counts as one unless more are asked for.
        """
        alone = jax.device_count() == 1 or (jax.default_backend() == "cpu" and jax.process_count() == 1)
        if self.mesh or (alone and self.mesh_request is None and not devices):
            return self
        mesh = build_mesh(self.mesh_request, default(len(devices or jax.devices())), devices)
        is_default_device = mesh.size == 1 and not devices and mesh.devices.item() == jax.devices()[0]
        return self if is_default_device else replace(self, mesh=mesh)

    @property
    def compute_dtype(self) -> jnp.dtype:
        """The type of the hidden states. CPUs have no fast bfloat16 arithmetic."""
        return jnp.dtype(self.dtype or ("float32" if dispatch.target_device_kind() == "cpu" else "bfloat16"))

    @property
    def activations(self) -> Activations | None:
        if self.dtype == "float32":
            return "float"
        return self.recipe.activations if self.recipe else None

    @property
    def cache_dtype(self) -> jnp.dtype:
        return jnp.dtype("int8" if self.kv_cache == "int8" else self.dtype or "bfloat16")


def _choice(name: str, value: str | None, choices: Collection[str]) -> Any:
    if value is not None and str(value).lower() not in choices:
        raise JaxqError(f"{name} is {value!r}: choose from {', '.join(choices)}")
    return value and value.lower()
