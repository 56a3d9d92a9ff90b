"""The old converters' way of naming sources and targets."""

from pathlib import Path

from mindone_opensora.base.errors import UserError
from mindone_opensora.commands import convert as converter
from mindone_opensora.config.tools import ConvertConfig
from mindone_opensora.weights.containers import INDEX_SUFFIX, WEIGHT_SUFFIXES, needed_shards


def _source(names: list[str]) -> str:
    """Several files are the shards of one model, whose index says which tensor is where."""
    if not names:
        raise UserError("src is not set.", "Pass --src.")
    if len(names) == 1:
        return names[0]
    paths = {Path(name).resolve() for name in names}
    for index in sorted(Path(names[0]).parent.glob(f"*{INDEX_SUFFIX}")):
        if paths >= {index.with_name(shard).resolve() for shard in needed_shards(index)}:
            return str(index)
    raise UserError(f"No index beside {names[0]} lists these files as its shards.", "Pass the model's folder as --src.")


def _target(source: Path, target: str | None) -> Path:
    if target and target.endswith(WEIGHT_SUFFIXES):
        return Path(target).expanduser()
    name = f"{source.stem}.ckpt" if source.is_file() and not source.name.endswith(INDEX_SUFFIX) else "model.ckpt"
    if target:
        return Path(target).expanduser() / name
    if not source.exists():
        raise UserError(f"{source} is not on this machine, so nothing can be written beside it.", "Pass --target.")
    return (source if source.is_dir() else source.parent) / name


def convert(config: ConvertConfig) -> None:
    source = _source(config.src)
    write = converter.convert_spatial_half if config.from_vae2d else converter.convert
    architecture = Path(config.architecture) if config.architecture else None
    write(source, _target(Path(source).expanduser(), config.target), config=architecture)
