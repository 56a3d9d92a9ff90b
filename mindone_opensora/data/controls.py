"""Finds and checks the files that direct each clip: its control video, its mask and its references."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from mindone_opensora.base.errors import UserError
from mindone_opensora.config.data import DataConfig
from mindone_opensora.data.aligned import Aligned, NamedFiles, aligned, name_in, require_fit, stored_sizes
from mindone_opensora.data.columns import UNDIRECTED, Directions
from mindone_opensora.data.dataset import Companion, Dataset
from mindone_opensora.data.text_files import printable
from mindone_opensora.data.windows import View

log = logging.getLogger(__name__)


def reference_name(place: int) -> str:
    return f"reference {place + 1}"


def _as_reference(view: View) -> View:
    return view._replace(shape=(1, *view.shape[1:]), start=0, stride=1, transform="canvas", backend="av")


def _control_names(dataset: Dataset, config: DataConfig) -> list[str]:
    """A masked clip that is its own control counts as having none, so that it is hidden under its mask."""
    names = []
    for options, clips, *_ in dataset.parts_under(config):
        folder = NamedFiles(options.control_folder, "control_folder") if options.control_folder else None
        for clip in clips:
            name, mask, _ = dataset.directions.get(clip, UNDIRECTED)
            if folder and not name:
                if not (path := folder.of(dataset.path(clip))):
                    raise UserError(
                        f"{options.control_folder} holds no control for {printable(dataset.name(clip))}.",
                        f"Add one named {printable(dataset.path(clip).name)}, or remove the clip.",
                    )
                name = name_in(dataset, path)
            names.append("" if mask and Path(name) == Path(dataset.names[clip]) else name)
    return names


def _references(dataset: Dataset, config: DataConfig, place: int) -> Aligned:
    listed = (dataset.directions.get(clip, UNDIRECTED).references for clip in range(len(dataset)))
    names, faults = ["".join(own[place : place + 1]) for own in listed], {}
    for clip, size in stored_sizes(dataset, names, [clip for clip, name in enumerate(names) if name], config).items():
        if reason := size if isinstance(size, str) else size[0] > 1 and "it is a video, and must be an image":
            faults[clip] = f"its reference {names[clip]} cannot be used: {reason}"
    return Aligned(replace(dataset, names=names, cuts={}), faults)


def inspect_controls(dataset: Dataset, config: DataConfig) -> dict[str, Aligned]:
    """Return the files of each kind that any clip has."""
    found, rows = {}, dataset.directions.values()
    if any(controls := _control_names(dataset, config)):
        found["control"] = aligned(dataset, config, controls, "control", is_mask=False)
    if any(each.mask for each in rows):
        masks = [dataset.directions.get(clip, UNDIRECTED).mask for clip in range(len(dataset))]
        found["mask"] = aligned(dataset, config, masks, "mask", is_mask=True)
    for place in range(max((len(each.references) for each in rows), default=0)):
        found[reference_name(place)] = _references(dataset, config, place)
    return found


def control_files(dataset: Dataset, config: DataConfig) -> dict[str, Companion]:
    found, companions = inspect_controls(dataset, config), {}
    require_fit(dataset, {clip: why for each in found.values() for clip, why in each.faults.items()})
    for name, (files, _) in found.items():
        whole = Companion(files, is_optional=True)
        companions[name] = whole if name in Directions._fields else whole._replace(view_of=_as_reference)
    return companions


def require_directions(
    dataset: Dataset, config: DataConfig, files: Mapping[str, Companion], made: Sequence[str]
) -> int:
    """Return how many clips have no file, and so need the `made` controls."""
    plain = [clip for clip in range(len(dataset)) if not any(each.clips.names[clip] for each in files.values())]
    if plain and not made:
        raise UserError(
            f"In {dataset.options_of(plain[0], config).csv_path}, {printable(dataset.name(plain[0]))} has no "
            "control, mask or references.",
            "Name one in a column of that name, or set made_controls.",
        )
    if plain:
        log.info("%d of %d clips name no control, and get these: %s.", len(plain), len(dataset), ", ".join(made))
    return len(plain)


def reference_counts(dataset: Dataset, config: DataConfig) -> set[int]:
    counts = {len(dataset.directions.get(clip, UNDIRECTED).references) for clip in range(len(dataset))}
    if len(counts) > 1 and any(shape.samples > 1 for _, shapes in config.batch_shapes() for shape in shapes):
        raise UserError(
            f"Some clips have {min(counts)} reference(s) and others {max(counts)}, so they cannot share a batch.",
            "Give all as many, or use a batch size of 1 with gradient_accumulation_steps.",
        )
    return counts


def refuse_unread(dataset: Dataset, config: DataConfig, read: Collection[str], model: str) -> None:
    """`read` are the columns that the model's conditions take."""
    remedy = "Train a model that does, such as VACE, or"
    if "control" not in read and any(part.config.control_folder for part in dataset.parts_under(config)):
        raise UserError(f"control_folder is set, and this {model} model takes no control.", f"{remedy} unset it.")
    for clip, files in dataset.directions.items():
        for column in (name for name in Directions._fields if getattr(files, name) and name not in read):
            raise UserError(
                f"{dataset.options_of(clip, config).csv_path} gives {printable(dataset.name(clip))} its {column}, "
                f"and this {model} model takes none.",
                f"{remedy} pass --use_controls False." + " A loss mask goes into loss_mask." * (column == "mask"),
            )
