"""FLUX.2 Klein, and Bonsai Image, which has its architecture, and how their files are read."""

import re
from functools import partial
from pathlib import Path
from typing import Any

from jaxq.errors import JaxqError
from jaxq.fields import LARGEST_SIZE, Fields
from jaxq.formats.comfy.names import LayerTable, in_original_names, renamed_by_table
from jaxq.formats.comfy.networks import DENOISER_LORA_PREFIXES, Architecture, Shapes
from jaxq.formats.files import read_fields
from jaxq.formats.tokenizers.hf import read_vocabulary
from jaxq.image.checkpoint import PipelineCheckpoint
from jaxq.image.export import diffusers as export
from jaxq.image.families import ImageFamily, Parts, encoders, qwen3, qwen_exports
from jaxq.image.families.flux import names as flux
from jaxq.image.families.flux.names import DOUBLE, SINGLE
from jaxq.image.families.klein.pipeline import QWEN3_CHAT, TOKEN_IDS, KleinPipeline
from jaxq.image.loading import diffusers
from jaxq.image.loading.components import SCHEDULER, Component, NetworkFiles, Tensors, renamed
from jaxq.models.image.klein.text_encoder import DEPTH

_BONSAI_TRANSFORMER = "transformer-packed-mflux"
_PUBLISHED_NAME = re.compile(r"klein(?:(?P<base>.*(?<![a-z])base(?![a-z]))|[-_. ]?[49]b)", re.IGNORECASE)
_WIDTH_OF_9B = 4096

_LAYERS: LayerTable = {
    **flux.SHARED_LAYERS,
    **flux.embedder_layers("time_in", "time_guidance_embed.timestep_embedder"),
    **flux.embedder_layers("guidance_in", "time_guidance_embed.guidance_embedder"),
    "double_stream_modulation_img.lin": "double_stream_modulation_img.linear",
    "double_stream_modulation_txt.lin": "double_stream_modulation_txt.linear",
    "single_stream_modulation.lin": "single_stream_modulation.linear",
    "double_blocks.#.img_mlp.0": f"{DOUBLE}.ff.linear_in",
    "double_blocks.#.img_mlp.2": f"{DOUBLE}.ff.linear_out",
    "double_blocks.#.txt_mlp.0": f"{DOUBLE}.ff_context.linear_in",
    "double_blocks.#.txt_mlp.2": f"{DOUBLE}.ff_context.linear_out",
    "single_blocks.#.linear1": f"{SINGLE}.attn.to_qkv_mlp_proj",
    "single_blocks.#.linear2": f"{SINGLE}.attn.to_out",
}
TRANSFORMER = Architecture(
    title="FLUX.2's transformer",
    markers=("double_stream_modulation_img.linear.weight",),
    translations={"double_stream_modulation_img.lin.weight": partial(renamed_by_table, _LAYERS)},
    for_comfy=lambda tensors, config: in_original_names(_LAYERS, tensors, gains="scale"),
    gguf_name="flux",
    sizes=flux.block_sizes,
    lora_prefixes=DENOISER_LORA_PREFIXES,
    original_layers=_LAYERS,
)
AUTOENCODER = Architecture(
    title="FLUX.2's autoencoder",
    markers=(*flux.AUTOENCODER.markers, "bn.running_mean"),
    translations=flux.AUTOENCODER.translations,
)


class _ChatTokenizer(Component):
    def from_folder(self, checkpoint: PipelineCheckpoint, name: str, folder: Path) -> PipelineCheckpoint:
        vocabulary = read_vocabulary(folder, Fields({}, str(folder)), LARGEST_SIZE)
        if vocabulary is None or not vocabulary.tokenizer_json:
            raise JaxqError(f"{folder} has no tokenizer.json: download or copy the checkpoint again")
        settings = {key: getattr(vocabulary, key) for key in ("chat_template", *TOKEN_IDS)}
        return checkpoint.with_settings(name, settings).with_tokenizer(name, vocabulary.tokenizer_json)


def _recognises(folder: Path) -> bool:
    is_bonsai = (folder / _BONSAI_TRANSFORMER).is_dir()
    return is_bonsai or diffusers.pipeline_class(folder) == "Flux2KleinPipeline"


def _read_index(folder: Path) -> dict[str, Any]:
    index = read_fields(folder / "model_index.json", optional=True)
    return {"is_distilled": index.flag("is_distilled", (folder / _BONSAI_TRANSFORMER).is_dir())}


def _after_parts(before: PipelineCheckpoint, after: PipelineCheckpoint, parts: Parts) -> PipelineCheckpoint:
    """Base and distilled transformers have the same shapes. Only an index or a name tells them apart."""
    if not (source := parts.get("transformer")):
        return after
    its_pipeline = (source if source.is_dir() else source.parent).parent
    if _recognises(its_pipeline):
        return after.with_settings("is_distilled", _read_index(its_pipeline)["is_distilled"])
    named = _PUBLISHED_NAME.search(source.name)
    if named and bool(named["base"]) == after.settings["is_distilled"]:
        kind = "base" if named["base"] else "distilled"
        raise JaxqError(
            f"{source} is named as a {kind} Klein, and {after.path} would sample it as the other kind: "
            f"give a {kind} Klein as the pipeline or, if the name is wrong, rename the file"
        )
    return after


def _repository_for(file: Path, tensors: Tensors) -> str:
    is_9b = "x_embedder.weight" in tensors and Shapes(tensors, file).size("x_embedder") == _WIDTH_OF_9B
    kind = "klein-base" if "base" in file.name.lower() else "klein"
    return f"black-forest-labs/FLUX.2-{kind}-{'9B' if is_9b else '4B'}"


def _text_encoder_tensors(tensors: Tensors) -> Tensors:
    def rename(name: str) -> str | None:
        name = name.removeprefix("model.")
        layer = re.match(r"layers\.([0-9]{1,6})\.", name)
        is_unread = name.startswith("lm_head.") or (layer and int(layer[1]) >= DEPTH)
        return None if is_unread else f"model.{name}"

    return renamed(tensors, rename)


def _exported_encoder(checkpoint: PipelineCheckpoint) -> export.Subfolder:
    """One unread layer follows those that are read, or transformers would give the last of them its norm."""
    config, tensors = export.config_of(checkpoint, "text_encoder"), checkpoint.tensors_of("text_encoder")
    if config["num_hidden_layers"] > DEPTH:
        first = checkpoint.tensors_of("text_encoder.model.layers.0")
        shapes = {f"model.layers.{DEPTH}.{name}": tensor.spec.shape for name, tensor in first.items()}
        tensors |= export.unread(shapes, "bfloat16")
        config |= {"num_hidden_layers": DEPTH + 1, "layer_types": ["full_attention"] * (DEPTH + 1)}
    return export.encoder("Qwen3ForCausalLM", qwen_exports.with_tied_head(config), tensors)


def _for_diffusers(checkpoint: PipelineCheckpoint) -> export.DiffusersLayout:
    vae = checkpoint.tensors_of("vae") | export.unread({"bn.num_batches_tracked": ()}, "int32")
    template = checkpoint.settings.get("tokenizer", {}).get("chat_template") or QWEN3_CHAT
    subfolders = {
        "text_encoder": _exported_encoder(checkpoint),
        "transformer": export.network(
            checkpoint, "transformer", "Flux2Transformer2DModel", guidance_embeds=False
        ),
        "vae": export.network(checkpoint, "vae", "AutoencoderKLFlux2", vae),
        "tokenizer": qwen_exports.tokenizer(checkpoint, chat_template=template),
        "scheduler": export.scheduler(checkpoint),
    }
    options = {"is_distilled": checkpoint.settings["is_distilled"]}
    return export.DiffusersLayout("Flux2KleinPipeline", subfolders, options)


FAMILY = ImageFamily(
    title="FLUX.2 Klein",
    pipeline=KleinPipeline,
    config="flux2-klein",
    recognises=_recognises,
    read_index=_read_index,
    components={
        "text_encoder": qwen3.Qwen3Files(encoders.QWEN3, _text_encoder_tensors, is_vl=False),
        # Klein never embeds its guidance, even in a transformer that has the layers for it.
        "transformer": NetworkFiles(TRANSFORMER, unused=r"\.guidance_embedder\."),
        "vae": NetworkFiles(AUTOENCODER, unused=r"^bn\.num_batches_tracked$"),
        "tokenizer": _ChatTokenizer(),
        "scheduler": SCHEDULER,
    },
    after_parts=_after_parts,
    for_diffusers=_for_diffusers,
    lora_pattern="to_qkv_mlp_proj|_stream_modulation",
    repository_for=_repository_for,
)
