"""The random FLUX.1 and Qwen-Image pipelines, and what diffusers computes with them.

Tests keep to these sizes wherever they can, so that they share compilations.
"""

import json
import shutil
from functools import cached_property
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

import jaxq

DATA = Path(__file__).parents[1] / "data"


class Tiny:
    def __init__(self, name, **extra):
        self.folder = DATA / name
        call = json.loads((self.folder / "expected.json").read_text(encoding="utf-8"))
        self.prompts = call["prompts"]
        names = ("height", "width", "steps", "guidance", "negative_prompt")
        self.arguments = {name: call[name] for name in names if name in call} | extra
        self.expected = load_file(self.folder / "expected.safetensors")

    @cached_property
    def model(self):
        return jaxq.load(self.folder, dtype="float32")

    @property
    def pipeline(self):
        return self.model.pipeline

    def request(self, **changes):
        return self.pipeline.request(self.prompts, **self.arguments | changes)

    def generate(self, model=None, prompts=None, **changes):
        return (model or self.model).generate(prompts or self.prompts, **self.arguments | changes)

    def latent(self, model=None, **changes):
        return np.asarray(self.generate(model, noise=self.expected["noise"], output="latent", **changes))

    def first_velocity(self, model=None, **changes):
        pipeline, request, noise = (
            (model or self.model).pipeline,
            self.request(**changes),
            self.expected["noise"],
        )
        state = next(pipeline.denoise(request, pipeline.encode(request), noise))
        return noise - np.asarray(state.estimate)  # The first time is 1.

    def copy(self, folder):
        return Path(shutil.copytree(self.folder, folder / "a copy"))


FLUX = Tiny("flux-tiny")
QWEN = Tiny("qwen-image-tiny")
EDIT = Tiny("qwen-image-edit-tiny", images=DATA / "qwen-image-edit-tiny" / "input.png", reference_area=128**2)


def assert_within(got, want, tolerance):
    assert np.shape(got) == np.shape(want)
    np.testing.assert_allclose(got, want, rtol=0, atol=tolerance)


def assert_pictures(got, want):
    """Within half a level, which is the rounding, and 1e-3."""
    assert_within(np.stack(got) / 255, want, 0.5 / 255 + 1e-3)


def distance(got, want):
    return np.linalg.norm(np.asarray(got, np.float64) - want) / np.linalg.norm(want)


def change_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text(encoding="utf-8")) | changes))
