"""One file, or the shards of one model, to tensors under the names that they are stored with."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from mindone_opensora.base.errors import UserError, listing
from mindone_opensora.base.files import read_json, unreadable
from mindone_opensora.base.tensorfile import TensorFile, damaged
from mindone_opensora.weights.containers.ckpt import read_ckpt
from mindone_opensora.weights.containers.pth import LEGACY_MAGIC, ZIP_MAGIC, read_pth
from mindone_opensora.weights.identify import known_formats, named_class
from mindone_opensora.weights.store import NOTE_KEY, Contents, LazyTensor, Tensors, read_note
from mindone_opensora.weights.t5 import unused_t5_names

_NUMBERS = re.compile(r"-(\d{1,5})-of-(\d{1,5})(?=\.[^/]*$)")
INDEX_SUFFIX = ".index.json"
WEIGHT_SUFFIXES = (".safetensors", ".sft", ".gguf", ".pth", ".pt", ".bin", ".ckpt", INDEX_SUFFIX)
# What a model folder calls its weights, in order of preference.
STANDARD_NAMES = (
    *(
        name + index
        for name in (
            "model.safetensors",
            "diffusion_pytorch_model.safetensors",
            "pytorch_model.bin",
            "diffusion_pytorch_model.bin",
        )
        for index in ("", INDEX_SUFFIX)
    ),
    "model.ckpt",
)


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


def weight_names(folder: Path) -> tuple[str, ...]:
    """Return the standard names, after any that the class in the folder's config.json has for itself."""
    config = folder / "config.json"
    with suppress(UserError):  # a damaged config is reported where it is needed
        if config.is_file() and (found := known_formats().get(str(named_class(read_json(config))))):
            return (*found.file_names, *STANDARD_NAMES)
    return STANDARD_NAMES


def read_container(path: Path, ema: bool = True) -> Contents:
    """One shard stands for all, with or without their index."""
    if path.name.endswith(INDEX_SUFFIX):
        return _read_shards(path)
    if not (names := shard_names(path.name)):
        return read_file(path, ema)
    index = path.with_name(whole_name(path.name) + INDEX_SUFFIX)
    if index.is_file() and path.name in needed_shards(index):
        return _read_shards(index)
    return _read_numbered([path.with_name(name) for name in names])


def distinct_models(files: Sequence[Path]) -> list[Path]:
    """Return one file for each model. Its index, or else its first shard, stands for all of its shards."""
    indexed = {
        path.with_name(path.name.removesuffix(INDEX_SUFFIX)) for path in files if path.name.endswith(INDEX_SUFFIX)
    }
    models: dict[Path, Path] = {}
    for path in files:
        names = shard_names(path.name)
        if not (names and path.with_name(whole_name(path.name)) in indexed):
            models.setdefault(path.with_name(names[0]) if names else path, path)
    return list(models.values())


def read_file(path: Path, ema: bool = True) -> Contents:
    """The first bytes decide the format: `.ckpt` and `.bin` are each used for more than one."""
    try:
        if not path.is_file():  # reading a pipe or a device might never end
            raise UserError(f"{path} is missing or is not a regular file.", "Download or copy it again.")
        with path.open("rb") as file:
            start = file.read(512)
        if not start:
            raise damaged(path, "it is empty")
        if start.startswith(b"version https://git-lfs"):
            raise UserError(f"{path} is a Git LFS pointer, not the weights.", "Run `git lfs pull` in its repository.")
        if start.startswith(ZIP_MAGIC) or (start.startswith(b"\x80") and LEGACY_MAGIC in start[:32]):
            return read_pth(path, ema, _one_network)
        if start.startswith(b"GGUF"):
            from mindone_opensora.weights.containers.gguf_file import read_gguf  # its library is slow to import

            return read_gguf(path)
        if start[4:9] == b"\0\0\0\0{" or path.suffix == ".safetensors":
            return _read_safetensors(path)
        if start[257:263] == b"ustar\0":
            raise UserError(
                f"{path} is a tar archive, which is not read.",
                "Unpack it. If it is a file of PyTorch's earliest format, load it in PyTorch and save it again.",
            )
        if path.suffix == ".ckpt":
            return read_ckpt(path)
    except OSError as error:
        raise unreadable(path, error) from error
    raise UserError(
        f"{path} is not a safetensors, PyTorch or MindSpore (.ckpt) file, nor GGUF.",
        "If it should be one, it is damaged: download or copy it again.",
    )


def _one_network(saved: object) -> object:
    for each in known_formats().values():
        saved = each.from_pickle(saved)
    return saved


def _read_safetensors(path: Path) -> Contents:
    file = TensorFile(path)
    tensors = {
        name: LazyTensor(shape, file.dtypes[name], partial(file.read, name), partial(file.read_range, name))
        for name, shape in file.shapes.items()
    }
    note = read_note(file.metadata[NOTE_KEY], path) if NOTE_KEY in file.metadata else None
    return Contents(tensors, (path,), note, from_mindspore=file.metadata.get("format") == "ms", header=file.metadata)


def needed_shards(index: Path) -> dict[str, list[str]]:
    """Each shard's file name, with the tensors wanted from it. Shards of T5's decoder alone are left out."""
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise damaged(index, "it has no weight_map")
    unused = unused_t5_names(weight_map)
    shards: dict[str, list[str]] = {}
    for name, shard in weight_map.items():
        # The name is checked, not its target: in the hub's cache every file is a link into another folder.
        if not isinstance(shard, str) or shard in ("", ".", "..") or not shard.isprintable() or set(shard) & set("/\\"):
            raise UserError(
                f"{index} puts {name} in {shard!r}, which is not a file name in its own folder.",
                "Keep the shards beside the index, and name them without a path.",
            )
        if name not in unused:
            shards.setdefault(shard, []).append(name)
    return shards


def _read_shards(index: Path) -> Contents:
    shards = needed_shards(index)
    tensors: Tensors = {}
    header: dict[str, str] = {}
    for shard, names in shards.items():
        contents = read_file(index.parent / shard)
        held, header = contents.tensors, header | dict(contents.header)
        if absent := [name for name in names if name not in held]:
            raise damaged(index.parent / shard, f"it lacks {listing(absent)}, which {index.name} places in it")
        tensors = held | tensors | {name: held[name] for name in names}  # the index decides between copies
    return Contents(tensors, tuple(index.parent / shard for shard in shards), header=header)


def _read_numbered(shards: Sequence[Path]) -> Contents:
    if absent := [shard.name for shard in shards if not shard.exists()]:
        raise UserError(
            f"{shards[0].parent} lacks {len(absent)} of a model's {len(shards)} shards: {listing(absent)}.",
            "Download or copy all of them into that folder.",
        )
    tensors: Tensors = {}
    header: dict[str, str] = {}
    for shard in shards:
        contents = read_file(shard)
        if twice := sorted(tensors.keys() & contents.tensors.keys()):
            raise UserError(
                f"{shard} and an earlier shard both hold {listing(twice, 3)}.",
                "Check that all shards are of one model, or put their index beside them.",
            )
        tensors |= contents.tensors
        header |= contents.header
    return Contents(tensors, tuple(shards), header=header)
