"""The table of families. `docs/extending.md` says how to add one."""

from jaxq.models.language.families import gemma3, llama, mistral, phi3, qwen
from jaxq.models.language.family import Family

FAMILIES: dict[str, Family] = {
    family.model_type: family
    for family in (
        llama.LLAMA,
        qwen.QWEN2,
        qwen.QWEN3,
        mistral.MISTRAL,
        phi3.PHI3,
        gemma3.GEMMA3,
    )
}
