"""Each tiny pipeline on a mesh, against the same on one device."""

import functools

import numpy as np

import jaxq
from tests.image import canter_tiny
from tests.image.tiny_pipelines import EDIT, FLUX, QWEN, distance

_TINY = {"flux": FLUX, "qwen-image": QWEN, "qwen-image-edit": EDIT}
PIPELINES = ("canter", *_TINY)

# Guidance thins the tokens to 6, which fewer meshes divide than all 24.
_CANTER = {"height": 64, "width": 96, "steps": 2, "pdg": "three_quarter"}


def load(name, mesh=None):
    if name in _TINY and mesh is None:
        return _TINY[name].model
    folder = _TINY[name].folder if name in _TINY else canter_tiny.shared_light_folder()
    return jaxq.load(folder, dtype="float32", mesh=mesh)


def latent_and_pixels(name, model, **more):
    """From the prompts and a seed. The pixels are the decoder's, before they are rounded to levels."""
    tiny = _TINY.get(name)
    prompts, arguments = (tiny.prompts, tiny.arguments) if tiny else (canter_tiny.PROMPTS, _CANTER)
    latent = model.generate(prompts, seed=3, output="latent", **arguments, **more)
    request = model.pipeline.request(prompts[0], seed=3, **arguments)
    return np.asarray(latent), np.asarray(model.pipeline.decode(request, latent[:1]))


@functools.cache
def unsharded(name):
    return latent_and_pixels(name, load(name))


def distances(name, results):
    """The relative L2 errors of a latent and its pixels."""
    return [distance(got, want) for got, want in zip(results, unsharded(name), strict=True)]
