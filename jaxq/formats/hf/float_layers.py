"""The layers that transformers or vLLM reads only in floats. Recipes spare them, and the writer checks."""

import re

from jaxq.models.language.config import DecoderConfig
from jaxq.models.language.families import FAMILIES

# A multi-token head, tables, routers and layers of a few rows.
_IN_FLOATS = re.compile(
    r"^mtp\.|embed|lm_head|attention_bias|\.gate\.|\.router\.|_expert_gate\.|\.in_proj_[ab]\."
)


def stays_in_floats(name: str) -> bool:
    return bool(_IN_FLOATS.search(name))


def why_no_packed_experts(config: DecoderConfig, is_nvfp4: bool) -> str | None:
    """Why transformers would compute with other values than these experts', or None."""
    if FAMILIES[config.model_type].hf.fused_experts:
        return f"transformers reads the experts of {config.model_type} only in floats"
    return "transformers leaves the scale of NVFP4 experts out" if is_nvfp4 else None
