"""The numbered files of one model, as in `model-00001-of-00003.safetensors`."""

import re

_NUMBERS = re.compile(r"-(\d{1,5})-of-(\d{1,5})(?=\.[^/]*$)")


def whole_name(name: str) -> str:
    """Return what a shard's model would be called as one file. Any other name stays as it is."""
    return _NUMBERS.sub("", name)


def shard_names(name: str) -> list[str]:
    """Return all shards of the model that this one belongs to, or nothing if it is no shard."""
    if not (found := _NUMBERS.search(name)) or not 1 <= int(found[1]) <= int(found[2]):
        return []
    before, after = name[: found.start(1)], name[found.end(1) :]
    return [f"{before}{number:0{len(found[1])}d}{after}" for number in range(1, int(found[2]) + 1)]


def is_pattern(name: str) -> bool:
    return "*" in name or "?" in name
