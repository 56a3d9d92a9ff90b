"""The parts of a diffusers pipeline of CogVideoX, from a folder or the hub. Each is fetched when it is asked for."""

from pathlib import Path
from typing import Any

from mindone_opensora.base.errors import UserError
from mindone_opensora.base.files import read_json
from mindone_opensora.families.cogvideox.formats import SCHEDULER_DEFAULTS, TRANSFORMER
from mindone_opensora.weights.hub import locate
from mindone_opensora.weights.identify import named_class

PARTS = ("transformer", "vae", "text_encoder", "tokenizer", "scheduler")


def part_source(pipeline: str | Path, part: str) -> str:
    """The path or hub name of a subfolder or file of the pipeline. `open_weights` takes that of a network."""
    folder = Path(pipeline).expanduser()
    if not str(pipeline) or not folder.exists():
        return f"{str(pipeline).rstrip('/')}/{part}"
    if not (folder / part).exists():
        raise UserError(
            f"{pipeline} is not a whole diffusers pipeline: it has no {part}.",
            f"Name the folder that holds {', '.join(PARTS)}.",
        )
    return str(folder / part)


def is_pipeline(source: str) -> bool:
    """A hub name is asked for its transformer's config."""
    if Path(source).expanduser().exists():
        return Path(source, "transformer", "config.json").expanduser().is_file()
    try:
        return locate(part_source(source, "transformer/config.json")).is_file()
    except UserError:
        return False


def transformer_config(pipeline: str | Path) -> dict[str, Any]:
    """Without fetching its weights."""
    config = read_json(locate(part_source(pipeline, "transformer/config.json")))
    if named_class(config) != TRANSFORMER:
        raise UserError(
            f"The transformer of {pipeline} is a {named_class(config)}, not a {TRANSFORMER}.", "Check the path."
        )
    return config


def tokenizer_file(pipeline: str | Path) -> Path:
    """A pipeline keeps it apart from the text encoder."""
    return locate(part_source(pipeline, "tokenizer/spiece.model"))


def scheduler_config(pipeline: str | Path) -> dict[str, Any]:
    """With the meaning that it has in diffusers, whose defaults are not the released values."""
    return SCHEDULER_DEFAULTS | read_json(locate(part_source(pipeline, "scheduler/scheduler_config.json")))
