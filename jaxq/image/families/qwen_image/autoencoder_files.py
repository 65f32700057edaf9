"""Wan's video autoencoder, cut down to what acts on a single frame, and made whole again for diffusers."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from jaxq.formats.checkpoint import StoredTensor
from jaxq.formats.tensors.views import rearranged
from jaxq.image.checkpoint import PipelineCheckpoint
from jaxq.image.export import diffusers

Tensors = Mapping[str, StoredTensor]


def for_one_frame(tensors: Tensors) -> Tensors:
    def cut(name: str, tensor: StoredTensor) -> StoredTensor:
        if name.endswith(".gamma"):
            return rearranged(tensor, np.ravel)
        if len(tensor.spec.shape) == 5:  # A video kernel, whose third axis is time.
            return rearranged(tensor, lambda kernel: kernel[:, :, -1])
        return tensor

    return {name: cut(name, tensor) for name, tensor in tensors.items()}


def subfolder(checkpoint: PipelineCheckpoint, opened_by: str, *, has_time_axis: bool) -> diffusers.Subfolder:
    """The weights for earlier frames are zeros, so it is right for pictures and of no use for video."""

    def whole(name: str, tensor: StoredTensor) -> StoredTensor:
        if name.endswith(".gamma"):
            axes = 2 if ".attentions." in name else 3
            return rearranged(tensor, lambda gain: gain.reshape(-1, *[1] * axes))
        if (
            has_time_axis
            and len(tensor.spec.shape) == 4
            and not re.search(r"\.(resample|attentions)\.", name)
        ):
            return rearranged(tensor, _with_earlier_frames)
        return tensor

    tensors = {name: whole(name, tensor) for name, tensor in checkpoint.tensors_of("vae").items()}
    in_time = checkpoint.settings["vae"].get("temperal_downsample", [False, True, True])
    shapes = _time_convolutions(tensors, in_time, (3, 1, 1) if has_time_axis else (1, 1))
    return diffusers.network(checkpoint, "vae", opened_by, tensors | diffusers.unread(shapes, "float32"))


def _with_earlier_frames(kernel: np.ndarray) -> np.ndarray:
    """A kernel spans as many frames as rows, and the last is the present one."""
    earlier = kernel.shape[2] - 1
    return np.pad(kernel[:, :, None], [(0, 0), (0, 0), (earlier, 0), (0, 0), (0, 0)])


def _time_convolutions(
    tensors: Tensors, in_time: Sequence[bool], kernel: tuple[int, ...]
) -> dict[str, tuple[int, ...]]:
    """The shapes of those that follow the resamplers of the levels `in_time`. Decoding doubles the frames."""
    shapes = {}
    for side, levels, factor in (("encoder", in_time, 1), ("decoder", in_time[::-1], 2)):
        found = (re.fullmatch(rf"({side}\.\w+\.(\d+).*)\.resample\.1\.weight", name) for name in tensors)
        resamplers = sorted(filter(None, found), key=lambda match: int(match[2]))
        for resampler, is_in_time in zip(resamplers, levels, strict=True):
            width = tensors[resampler[0]].spec.shape[1]
            if is_in_time:
                shapes[f"{resampler[1]}.time_conv.weight"] = (factor * width, width, *kernel)
                shapes[f"{resampler[1]}.time_conv.bias"] = (factor * width,)
    return shapes
