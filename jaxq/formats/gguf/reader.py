"""A language model in a GGUF file."""

from pathlib import Path

from jaxq.fields import Fields
from jaxq.formats.checkpoint import Checkpoint, StoredTensor
from jaxq.formats.gguf.config import architecture_keys, find_family, read_about, read_config
from jaxq.formats.gguf.names import model_tensors
from jaxq.formats.gguf.rope import ROPE_TENSORS
from jaxq.formats.mtp.gguf import head_beside, head_within
from jaxq.formats.tensors.other_parts import language_tensors
from jaxq.formats.tokenizers.gguf import read_vocabulary
from jaxq.formats.vision.mmproj import tower_beside, tower_within
from jaxq.models.language.family import ONLY_A_HEAD


def read_gguf(path: Path, metadata: Fields, stored: dict[str, StoredTensor]) -> Checkpoint:
    """`metadata` and `stored` are what `open_tensors` gives."""
    family = find_family(metadata)
    config = read_config(metadata, family, stored)
    has_draft_head = "nextn_predict_layers" in architecture_keys(metadata)
    within = tower_within(path, metadata, stored, config)
    blocks = config.num_hidden_layers if has_draft_head else None
    open_head = head_within(path, stored, config) if has_draft_head else None
    if open_head and not any(name.startswith("blk.0.") for name in stored):
        raise metadata.error(ONLY_A_HEAD)
    stored = language_tensors(stored, path, blocks, sees=bool(within), drafts=bool(open_head))
    weights = {name: tensor for name, tensor in stored.items() if name not in ROPE_TENSORS}
    is_alias = metadata.text("general.architecture") in family.gguf.aliases
    usual_pre = family.gguf.pre_tokenizer if is_alias else None
    return Checkpoint(
        format="gguf",
        path=str(path),
        config=config,
        vocabulary=read_vocabulary(metadata, config.vocab_size, usual_pre),
        tensors=model_tensors(weights, config, metadata),
        about=read_about(metadata),
        open_tower=within or tower_beside(path, config),
        open_head=open_head or head_beside(path, config),
    )
