"""What diffusers computed with the files of `seeded_files`, and the calls that should give the same."""

import atexit
import functools
import shutil
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

import jaxq
from tests.image import seeded_files
from tests.image.tiny_pipelines import FLUX, assert_within, distance

EXPECTED = load_file(seeded_files.STORED / "expected.safetensors")
SHORT = {"steps": 2, "max_sequence_length": 64}


@functools.cache
def shared_folder(name):
    root = tempfile.mkdtemp(name)
    atexit.register(shutil.rmtree, root)
    return Path(root)


@functools.cache
def flux_lora_files():
    return seeded_files.write_loras(shared_folder("loras"), seeded_files.flux_loras())


@functools.cache
def flux_with_loras():
    return jaxq.load(FLUX.folder, dtype="float32", adapters=flux_lora_files())


@functools.cache
def klein_folder():
    return seeded_files.write_klein(shared_folder("klein"))


@functools.cache
def klein():
    return jaxq.load(klein_folder(), dtype="float32")


def klein_latent(model, **changes):
    arguments = {"noise": seeded_files.KLEIN_NOISE, "output": "latent", **seeded_files.KLEIN_CALL}
    return np.asarray(model.generate(seeded_files.KLEIN_PROMPTS, **arguments | changes))


def assert_as_in_diffusers(latent, name):
    assert distance(latent, EXPECTED[name]) < 2e-5
    assert_within(latent, EXPECTED[name], 1e-4)
