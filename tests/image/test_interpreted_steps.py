"""A quantized step of each tiny denoiser through the TPU and Hopper interpreters."""

from functools import cache

import jax
import numpy as np
import pytest

import jaxq
from jaxq.kernels.backends import dispatch
from tests.image import canter_tiny
from tests.image.tiny_pipelines import FLUX, QWEN, distance
from tests.kernels.backends import gpu_harness, tpu_harness

pytestmark = pytest.mark.heavy


@jax.jit
def step(denoiser, *arguments):
    return denoiser(*arguments)


def flow_step(tiny, recipe):
    """Cut to a few tokens, because interpreting is slow."""
    encoded = jax.device_get(tiny.pipeline.encode(tiny.request()))
    cut = {"pooled": encoded.pooled[:1]} if tiny is FLUX else {"lengths": np.array([11])}
    encoded, latent = (
        encoded._replace(text=encoded.text[:1, :16], **cut),
        tiny.expected["noise"][:1, :, :4, :8],
    )
    arguments = tiny.pipeline.denoiser_arguments(tiny.request(height=32, width=64), encoded, latent, 1)
    return jaxq.load(tiny.folder, recipe, attention="int8").module.transformer, *arguments


def canter_step():
    stored = canter_tiny.vectors()
    denoiser = jaxq.load(canter_tiny.shared_light_folder(), "int8", attention="int8").module.denoiser
    text = denoiser.read_text(stored["text/context"][:1], stored["text/mask"][:1].sum(1, np.int32))
    time, grid = denoiser.read_time(stored["denoiser/t"][:1]), denoiser.read_grid(4, 6)
    return denoiser, stored["denoiser/z"][:1], text, time, grid, -0.3


# Qwen-Image's snapshot is packed as it is stored.
STEPS = {
    "canter": canter_step,
    "flux": lambda: flow_step(FLUX, "int8"),
    "qwen-image": lambda: flow_step(QWEN, None),
}


@cache
def on_xla(name):
    arguments = STEPS[name]()
    with dispatch.assume_device("xla"):
        return arguments, np.asarray(step(*arguments))


@pytest.mark.slow
def test_a_quantized_canter_is_near_the_float_one():
    assert 1e-4 < distance(on_xla("canter")[1], canter_tiny.vectors()["denoiser/full"][:1]) < 3e-2


@pytest.mark.parametrize(
    ("device", "harness"),
    [pytest.param("tpu", tpu_harness, marks=pytest.mark.slow), ("gpu", gpu_harness)],
    ids=["tpu", "gpu"],
)
@pytest.mark.parametrize(
    "name", [name if name == "flux" else pytest.param(name, marks=pytest.mark.slow) for name in STEPS]
)
def test_an_interpreted_step_agrees_with_xla(name, device, harness):
    arguments, wanted = on_xla(name)
    with harness.interpreted(), dispatch.recording() as chosen:
        error = distance(step(*arguments), wanted)
    chosen.pop("fused_matmul", None)  # It declines many tokens on a GPU.
    assert chosen == {"matmul": {device}, "attention": {device}}
    assert error < 2e-2
