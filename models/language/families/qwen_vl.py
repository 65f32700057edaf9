"""The decoders of Qwen2.5-VL and Qwen3-VL. They are Qwen2's and Qwen3's, with M-RoPE."""

import dataclasses
from collections.abc import Sequence

from jaxq.fields import Fields
from jaxq.models.language.config import DecoderConfig
from jaxq.models.language.families.qwen import QWEN2, QWEN3
from jaxq.models.language.families.qwen3_moe import QWEN3_MOE
from jaxq.models.language.family import Family, Settings

# Ollama has its own names for the sections.
_GGUF_SECTIONS = ("rope.dimension_sections", "rope.mrope_section", "mrope_sections")


def mrope_settings(stated: Sequence[int], pairs: int, interleaved: bool, usual: Sequence[int]) -> Settings:
    """The config's fields for M-RoPE. GGUF has a fourth section, which is empty.

    Interleaved sections need not add up: the rows and the columns take at most a third each, and the time has
    the rest.
    """
    sections = tuple((stated or usual)[:3])
    if interleaved and len(sections) == 3:
        rows, columns = min(sections[1], (pairs + 1) // 3), min(sections[2], pairs // 3)
        sections = (pairs - rows - columns, rows, columns)
    return {"mrope_section": sections, "mrope_interleaved": interleaved}


def stated_sections(fields: Fields) -> list[int]:
    """Those of a `config.json`, in either style."""
    found = (
        fields.child(key, {}).items("mrope_section", int, []) for key in ("rope_scaling", "rope_parameters")
    )
    return next(filter(None, found), [])


def stated_gguf_sections(keys: Fields) -> list[int]:
    keys.accept(*_GGUF_SECTIONS, "rope.mrope_interleaved")
    return keys.items(keys.first_of(*_GGUF_SECTIONS), int, [])


def mrope_json(config: DecoderConfig) -> Settings:
    return {"mrope_section": list(config.mrope_section), "mrope_interleaved": config.mrope_interleaved}


def _with_mrope(
    plain: Family,
    *,
    model_type: str,
    class_name: str,
    architectures: tuple[str, ...],
    usual: tuple[int, ...],
    interleaved: bool,
    fixed: Settings | None = None,
) -> Family:
    """`fixed` are the settings that transformers does not take from the config."""

    def read(fields: Fields) -> Settings:
        even = fields.size("hidden_size") // fields.size("num_attention_heads")
        mrope = mrope_settings(
            stated_sections(fields), fields.size("head_dim", even) // 2, interleaved, usual
        )
        return plain.hf.read(fields) | mrope | (fixed or {})

    def write(config: DecoderConfig) -> Settings:
        rope = {"rope_theta": config.rope_theta, **mrope_json(config)}
        return plain.hf.write(config) | {"rope_parameters": rope}

    def read_gguf(keys: Fields) -> Settings:
        keys.accept("n_deepstack_layers")  # The tower has them.
        even = keys.size("embedding_length") // keys.size("attention.head_count")
        pairs = keys.size("attention.key_length", even) // 2
        return plain.gguf.read(keys) | mrope_settings(stated_gguf_sections(keys), pairs, interleaved, usual)

    def write_gguf(config: DecoderConfig) -> Settings:
        keys = plain.gguf.write(config) | {_GGUF_SECTIONS[0]: [*config.mrope_section, 0]}
        deepstack = config.vectors_per_picture_token - 1
        return keys | ({"n_deepstack_layers": deepstack} if deepstack > 0 else {})

    hf = dataclasses.replace(
        plain.hf,
        class_name=class_name,
        aliases=(model_type,),
        multimodal_type=model_type,
        rope_aliases={"mrope": "default"},
        read=read,
        write=write,
        fused_experts=True,
        may_transpose_experts=True,
    )
    gguf = dataclasses.replace(
        plain.gguf, architecture=architectures[0], aliases=architectures[1:], read=read_gguf, write=write_gguf
    )
    return dataclasses.replace(plain, model_type=f"{model_type}_text", hf=hf, gguf=gguf)


QWEN2_5_VL = _with_mrope(
    QWEN2,
    model_type="qwen2_5_vl",
    class_name="Qwen2_5_VLForConditionalGeneration",
    architectures=("qwen2vl", "qwen25vl"),
    usual=(16, 24, 24),
    interleaved=False,
)
QWEN3_VL = _with_mrope(
    QWEN3,
    model_type="qwen3_vl",
    class_name="Qwen3VLForConditionalGeneration",
    architectures=("qwen3vl",),
    usual=(24, 20, 20),
    interleaved=True,
)
QWEN3_VL_MOE = _with_mrope(
    QWEN3_MOE,
    model_type="qwen3_vl_moe",
    class_name="Qwen3VLMoeForConditionalGeneration",
    architectures=("qwen3vlmoe",),
    usual=(24, 20, 20),
    interleaved=True,
    fixed={"norm_topk_prob": True},
)
