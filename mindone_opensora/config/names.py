"""Finds a config by its path, or one that ships with the package by its name."""

from pathlib import Path

from mindone_opensora.base.errors import UserError, suggest

# In a checkout, a link to `configs/`; in a wheel, a copy.
_SHIPPED = Path(__file__).with_name("shipped")


def shipped_configs() -> dict[str, Path]:
    paths = sorted(_SHIPPED.resolve().glob("*/*.yaml"))
    return {f"{path.parent.name}/{path.stem}": path for path in paths}


def find_config(name: str | Path, folder: Path = Path()) -> Path:
    """A file wins over a name. Only a name without a file's suffix is looked up, so a mistyped path stays an error."""
    path = folder / Path(name).expanduser()
    if path.is_file() or path.suffix.lower() in (".yaml", ".yml", ".py", ".json"):
        return path
    shipped = shipped_configs()
    if str(name) in shipped:
        return shipped[str(name)]
    if path.exists() and not path.is_dir():  # a pipe, as from <(...)
        return path
    families = sorted({each.partition("/")[0] for each in shipped})
    same_family = [each for each in shipped if each.partition("/")[0] == str(name).partition("/")[0]]
    choices = f"The package has {', '.join(same_family or (f'{family}/...' for family in families))}."
    raise UserError(
        f"The config {name} is neither a file nor a name.", f"{suggest(str(name), shipped)} {choices}".strip()
    )
