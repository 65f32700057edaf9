"""FLUX.2 Klein, from a prompt and any input pictures to a picture."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from PIL import Image

from jaxq.errors import JaxqError
from jaxq.fields import Fields
from jaxq.formats.checkpoint import Vocabulary
from jaxq.formats.hf.config import decoder_config
from jaxq.image import prompts
from jaxq.image.loading.diffusers import parse_config
from jaxq.image.pipeline import Networks
from jaxq.image.request import Defaults, ImageRequest
from jaxq.image.sampling.flow import (
    PIXELS_PER_TOKEN,
    EditOptions,
    FlowPipeline,
    require_width,
    to_tokens,
    token_grid,
)
from jaxq.image.sampling.schedule import Schedule
from jaxq.media.pictures import to_pixels
from jaxq.models.image.joint_attention import EPSILON, JointContext, Modulations
from jaxq.models.image.klein.autoencoder import Flux2Autoencoder, Flux2AutoencoderConfig
from jaxq.models.image.klein.text_encoder import DEPTH, TAPPED_LAYERS, KleinTextEncoder
from jaxq.models.image.klein.transformer import Flux2Config, Flux2Transformer
from jaxq.text.chat.template import ChatTemplate
from jaxq.text.tokenizer.tokenizer import Tokenizer, byte_vocabulary

_MAX_TOKENS = 512
_AREA = 1024**2

# What Qwen3's chat template makes of one message when it is not to think.
QWEN3_CHAT = (
    "<|im_start|>user\n{{ messages[0].content }}<|im_end|>\n<|im_start|>assistant\n"
    "{{ '<think>\\n\\n</think>\\n\\n' }}"
)
TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


class KleinEncoding(NamedTuple):
    text: jax.Array
    references: list[jax.Array]


@dataclass(frozen=True, kw_only=True)
class KleinSchedule(Schedule):
    """Black Forest Labs fitted the shift as a line in the tokens, at 10 and at 200 steps."""

    def log_shift(self, steps: int, tokens: int) -> float:
        at_200 = 0.00016927 * tokens + 0.45666666
        if tokens > 4300:  # Past about 1024 x 1024, their fit no longer depends on the steps.
            return at_200
        at_10 = 8.73809524e-05 * tokens + 1.89833333
        return at_10 + (at_200 - at_10) * (steps - 10) / (200 - 10)


class KleinPipeline(FlowPipeline):
    family = "flux2-klein"
    Options = EditOptions
    text_encoders = ("text_encoder",)
    block_lists = ("transformer_blocks", "single_transformer_blocks")
    in_every_step = ("*.attn.*", "*.ff.*", "*.ff_context.*")
    max_pictures = 8
    sees_masked_picture = True
    inpainting_strength = 0.8

    def __init__(self, settings: Mapping[str, Any], tokenizers: Mapping[str, str], dtype: DTypeLike) -> None:
        fields = Fields(settings, "config")
        text = decoder_config(fields.child("text_encoder"))
        if text.model_type != "qwen3" or text.sliding_window or text.num_hidden_layers < DEPTH:
            raise fields.error(f"the text encoder should be Qwen3, with no window and {DEPTH} layers or more")
        transformer = parse_config(Flux2Config, fields.child("transformer"), patch_size=1, eps=EPSILON)
        vae = parse_config(Flux2AutoencoderConfig, fields.child("vae"), act_fn="silu", patch_size=[2, 2])
        require_width("text_encoder", len(TAPPED_LAYERS) * text.hidden_size, transformer.joint_attention_dim)
        require_width("vae", 4 * vae.latent_channels, transformer.in_channels)
        self.schedule = KleinSchedule.parse(fields.child("scheduler"))
        self.module = Networks(
            text_encoder=KleinTextEncoder(text, dtype),
            transformer=Flux2Transformer(transformer, dtype),
            vae=Flux2Autoencoder(vae, dtype),
        )
        self._is_distilled = fields.flag("is_distilled")
        tokenizer = Tokenizer(_vocabulary(tokenizers.get("tokenizer"), fields.child("tokenizer", {})))
        prompts.require_rows(tokenizer.size, text.vocab_size)
        self._chat, self._pad = ChatTemplate(tokenizer), tokenizer.vocabulary.pad_token_id
        if self._pad is None:
            self._pad = tokenizer.added_ids.get("<|endoftext|>", 0)

    def defaults(self, images: Sequence[Image.Image]) -> Defaults:
        width, height = _reference_size(images[0], _AREA)[1] if images else (1024, 1024)
        steps, guidance = (4, 1.0) if self._is_distilled else (50, 4.0)
        return Defaults(width=width, height=height, steps=steps, guidance=guidance)

    def check(self, request: ImageRequest) -> None:
        super().check(request)
        if self._is_distilled and request.guidance > 1:
            raise JaxqError(f"guidance is {request.guidance}, but a distilled Klein takes none: leave it out")
        if request.guidance <= 1 and any(map(str.strip, request.negative_prompts or ())):
            raise JaxqError("Klein reads a negative prompt only in a base model, with guidance above 1")

    def cfg_scale(self, request: ImageRequest) -> float:
        return request.guidance

    def tokens(self, request: ImageRequest) -> tuple[np.ndarray, np.ndarray]:
        """The ids of each text as a chat, padded to the full length, and their lengths."""
        asked = request.options.max_sequence_length
        limit, rows = asked or _MAX_TOKENS, []
        for text in self.texts(request):
            chat = self._chat.render([{"role": "user", "content": text}], enable_thinking=False)
            rows.append(prompts.within_limit(self._chat.encode(chat), limit, "Qwen3", asked))
        return prompts.padded(rows, limit, self._pad or 0)

    def encode(self, request: ImageRequest) -> KleinEncoding:
        pictures = [_as_reference(picture, request.options.reference_area) for picture in request.images]
        references = [self.module.vae.encode(to_pixels(picture)) for picture in pictures]
        return KleinEncoding(self.module.text_encoder(*self.tokens(request)), references)

    def latent_mask(self, repainted: np.ndarray) -> np.ndarray:
        """diffusers reduces Klein's mask bilinearly, which is the mean of each token's four middle pixels."""
        middle = PIXELS_PER_TOKEN // 2
        cells = repainted.reshape(
            -1, PIXELS_PER_TOKEN, repainted.shape[1] // PIXELS_PER_TOKEN, PIXELS_PER_TOKEN
        )
        return cells[:, middle - 1 : middle + 1, :, middle - 1 : middle + 1].mean((1, 3))

    def context(self, request: ImageRequest, encoded: KleinEncoding) -> JointContext:
        transformer, latents = self.module.transformer, encoded.references
        grids = [token_grid(request), *(latent.shape[2:] for latent in latents)]
        references = jnp.concatenate([to_tokens(one, 1) for one in latents], axis=1) if latents else None
        return transformer.context(
            encoded.text, references, transformer.rotation(grids, encoded.text.shape[1])
        )

    def modulations(self, request: ImageRequest, encoded: KleinEncoding, times: np.ndarray) -> Modulations:
        return self.module.transformer.modulations(times)


def _vocabulary(tokenizer_json: str | None, settings: Fields) -> Vocabulary:
    if tokenizer_json is None:
        return dataclasses.replace(byte_vocabulary(), chat_template=QWEN3_CHAT)
    ids: dict[str, Any] = {key: settings.count(key, None) for key in TOKEN_IDS}
    template = settings.text("chat_template", QWEN3_CHAT)
    return Vocabulary(tokenizer_json=tokenizer_json, chat_template=template, **ids)


def _reference_size(picture: Image.Image, area: int) -> tuple[tuple[int, int], tuple[int, int]]:
    """The picture's size once it has at most `area` pixels, and that size in whole tokens."""
    scale = min(math.sqrt(area / (picture.width * picture.height)), 1)
    reduced = max(int(picture.width * scale), 1), max(int(picture.height * scale), 1)
    width, height = (max(side // PIXELS_PER_TOKEN, 1) * PIXELS_PER_TOKEN for side in reduced)
    return reduced, (width, height)


def _as_reference(picture: Image.Image, area: int) -> Image.Image:
    """Reduced, then cut to whole tokens about its centre. One that is smaller than a token is enlarged."""
    reduced, (width, height) = _reference_size(picture, area)
    picture = picture.resize((max(reduced[0], width), max(reduced[1], height)), Image.Resampling.LANCZOS)
    left, top = (picture.width - width) // 2, (picture.height - height) // 2
    return picture.crop((left, top, left + width, top + height))
