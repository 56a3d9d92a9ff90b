"""The parts of a diffusers pipeline, from a folder or the hub. Each is fetched when it is asked for."""

from pathlib import Path
from typing import Any

from mindone_opensora.base.errors import UserError
from mindone_opensora.base.files import read_json
from mindone_opensora.weights.hub import locate
from mindone_opensora.weights.identify import named_class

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


def is_pipeline(source: str) -> bool:
    """Look for a transformer's config, on the disk or the hub."""
    if Path(source).expanduser().exists():
        return Path(source, "transformer", "config.json").expanduser().is_file()
    try:
        return locate(part_source(source, "transformer/config.json")).is_file()
    except UserError:
        return False


def transformer_config(pipeline: str | Path, kind: str) -> dict[str, Any]:
    """Read its config.json without fetching its weights."""
    config = read_json(locate(part_source(pipeline, "transformer/config.json")))
    if named_class(config) != kind:
        raise UserError(f"The transformer of {pipeline} is a {named_class(config)}, not a {kind}.", "Check the path.")
    return config


def tokenizer_file(pipeline: str | Path) -> Path:
    """Find the vocabulary, which a pipeline keeps apart from the text encoder."""
    return locate(part_source(pipeline, "tokenizer/spiece.model"))


def scheduler_config(pipeline: str | Path) -> dict[str, Any]:
    return read_json(locate(part_source(pipeline, "scheduler/scheduler_config.json")))
