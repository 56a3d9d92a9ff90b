"""The parts of a diffusers pipeline, from a folder or the hub. Each is fetched when it is asked for."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import model_validator

from mindone_opensora.base.errors import UserError, suggest
from mindone_opensora.base.files import read_json
from mindone_opensora.config.diffusion import StartConfig
from mindone_opensora.config.encoders import text_stand_in
from mindone_opensora.config.schema import Precision
from mindone_opensora.config.section import option
from mindone_opensora.weights.containers import WEIGHT_SUFFIXES
from mindone_opensora.weights.formats import USUAL_PARTS
from mindone_opensora.weights.hubs import HubSource, absolute_source, is_hub_name, locate
from mindone_opensora.weights.hubs.client import DownloadFailed
from mindone_opensora.weights.identify import known_formats, named_class
from mindone_opensora.weights.parts import is_all_in_one
from mindone_opensora.weights.t5 import VOCABULARY_FILES

PARTS = ("transformer", "vae", "text_encoder", "tokenizer", "scheduler")


def part_source(pipeline: str | Path, part: str) -> str:
    """Return the path or hub name of a subfolder or file of the pipeline. `open_weights` takes that of a network."""
    folder = Path(pipeline).expanduser()
    if not str(pipeline) or not folder.exists():
        return f"{str(pipeline).rstrip('/')}/{part}"
    if not (folder / part).exists():
        raise UserError(
            f"{pipeline} is not a whole diffusers pipeline: it has no {part}.",
            f"Name the folder that holds {', '.join(PARTS)}.",
        )
    return str(folder / part)


def small_file(pipeline: str | Path, name: str) -> Path | None:
    """Return a config or a vocabulary of the pipeline, from the disk or the hub, or None if it has none."""
    try:
        return locate(part_source(pipeline, name))
    except DownloadFailed:
        raise
    except UserError:
        return None


def config_alone(source: str) -> dict[str, Any] | None:
    """Return a network's config.json without fetching its weights, and without waiting long for a hub."""
    if is_hub_name(source):
        HubSource(source).answers_soon()
    path = None if source.endswith(WEIGHT_SUFFIXES) else small_file(source, "config.json")
    return read_json(path) if path else None


def denoiser_sources(pipeline: str) -> list[str]:
    """Return the denoisers of a pipeline in any layout, from noise to data. Anything else has none.

    Of two experts one may be absent, since training needs only the other.
    """
    if is_all_in_one(pipeline):
        return [pipeline]
    root, formats = pipeline.rstrip("/"), known_formats().values()
    top: dict[str, Any] = {}
    config = small_file(pipeline, "config.json")
    with suppress(UserError):  # a damaged config is reported where it is needed
        top = read_json(config) if config else {}
    if any(each.is_original_pipeline(top) for each in formats):
        return [pipeline]
    if named_class(top) in known_formats() and not Path(pipeline).expanduser().exists():
        return []  # one network on the hub, which behind a firewall is slow to say what it lacks
    index = small_file(pipeline, "model_index.json")
    listed = read_json(index).get("transformer_2") if index else small_file(pipeline, "transformer_2/config.json")
    if listed not in (None, [None, None]):
        return [f"{root}/transformer", f"{root}/transformer_2"]
    for folders in (("transformer",), *(each.expert_folders for each in formats)):
        if any(small_file(pipeline, f"{folder}/config.json") for folder in folders):
            return [f"{root}/{folder}" for folder in folders]
    return []


def encoder_sources(pipeline: str) -> dict[str, str]:
    """Return the source of each encoder, by the option that would replace it. Only configs are fetched."""
    configs = (small_file(source, "config.json") for source in denoiser_sources(pipeline))
    config = next((read_json(path) for path in configs if path), {})
    named = (each for each in known_formats().values() if named_class(config) in (each.name, *each.aliases))
    parts = next((each.pipeline_parts(pipeline, config) for each in named), USUAL_PARTS)
    return {option: f"{pipeline.rstrip('/')}/{part}" for option, part in parts.items()}


def transformer_config(pipeline: str | Path, kind: str, part: str = "transformer") -> dict[str, Any]:
    """Read its config.json without fetching its weights."""
    config = read_json(locate(part_source(pipeline, f"{part}/config.json")))
    if named_class(config) != kind:
        raise UserError(f"The transformer of {pipeline} is a {named_class(config)}, not a {kind}.", "Check the path.")
    return config


def tokenizer_file(pipeline: str | Path) -> Path:
    """Find the vocabulary, which a pipeline keeps apart from the text encoder."""
    usual, other = (f"tokenizer/{name}" for name in VOCABULARY_FILES)
    # The last try only fails, with the cause.
    return small_file(pipeline, usual) or small_file(pipeline, other) or locate(part_source(pipeline, usual))


def scheduler_config(pipeline: str | Path) -> dict[str, Any]:
    return read_json(locate(part_source(pipeline, "scheduler/scheduler_config.json")))


class PipelineConfig(StartConfig):
    """The `model` section of a family that is released as pipelines."""

    model_path: str | None = option(None, "Folder or hub name of a pipeline, which supplies every network.")
    pretrained_model_path: str | None = option(None, "Transformer weights, in place of the pipeline's.")
    preset: str | None = None  # a family lists its own
    transformer: dict[str, Any] = option({}, "Fields of a new transformer, in place of the preset's.")
    vae_checkpoint: str | None = option(None, "VAE weights, in place of the pipeline's; random:tiny is untrained.")
    vae_dtype: Precision = option("auto", "Compute type of the VAE.")
    t5_model_name_or_path: str | None = option(None, "T5 weights, in place of the pipeline's; or random:tiny.")
    t5_dtype: Precision = option("auto", "Compute type of T5; with fp16 its largest values stay in fp32.")

    @model_validator(mode="after")
    def _has_one_transformer(self) -> "PipelineConfig":
        if self.model_path and self.preset:
            raise ValueError("model_path and preset both say what the model is; unset one")
        if self.transformer and (self.model_path or self.pretrained_model_path):
            raise ValueError("transformer describes a new model, so it does not go with weights")
        return self

    def source(self) -> str | None:
        if self.model_path and not self.pretrained_model_path:
            return part_source(self.model_path, "transformer")
        return self.pretrained_model_path

    def part(self, option: str, part: str) -> str:
        """Return the source that an option names, or else the pipeline's own."""
        if given := getattr(self, option):
            return str(given)
        if not self.model_path:
            raise UserError(f"Neither model_path nor {option} is set.", "Name a diffusers pipeline with --model_path.")
        if is_all_in_one(self.model_path):
            return self.model_path
        folder = Path(self.model_path).expanduser()
        # It is missed only when it is loaded, which a run from a cache may never do.
        return str(folder.resolve() / part) if folder.exists() else part_source(self.model_path, part)

    def text_stand_in(self) -> dict[str, str | None]:
        """Return the setting that spares `plan` the download of the text encoder."""
        own = {}
        if self.model_path and is_hub_name(self.model_path):
            HubSource(self.model_path).answers_soon()
            own = encoder_sources(self.model_path)
        return text_stand_in(self.t5_model_name_or_path or own.get("t5_model_name_or_path"))

    def new_transformer(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Return the preset's fields with the user's changes."""
        if unknown := sorted(self.transformer.keys() - fields.keys()):
            raise UserError(f"transformer has the unknown field '{unknown[0]}'.", suggest(unknown[0], fields))
        return fields | self.transformer

    def recorded(self) -> dict[str, str]:
        """Return the sources that a checkpoint remembers for `sample`."""
        names = {"model_path", "vae_checkpoint", "t5_model_name_or_path", "image_encoder_path"}
        return {name: absolute_source(source) for name, source in self.model_dump(include=names).items() if source}
