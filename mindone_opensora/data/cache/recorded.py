"""A table as a cache records it, so that training needs neither the table nor its footage."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from mindone_opensora.base.places import as_place
from mindone_opensora.config.data import DataConfig
from mindone_opensora.config.section import Trait
from mindone_opensora.data.cache.claims import ENTRY_KINDS, Arrays, Claim
from mindone_opensora.data.cache.footage import CLIPS, Footage
from mindone_opensora.data.columns import Details, Directions
from mindone_opensora.data.dataset import Companion, Dataset, Part
from mindone_opensora.data.inspection import part_settings
from mindone_opensora.media.excerpt import Cut, Moment

_ROWS_AT_A_TIME = 10_000  # so that a large table is never in memory twice
_ALSO_READ_WITH = ("filter_data", "data_root", "video_column", "caption_column", "image_column")


class Needed(NamedTuple):
    """The entries of one kind that a job can ask for."""

    numbers: np.ndarray
    clips: np.ndarray  # for each, one that it serves, or -1


class Inventory(NamedTuple):
    """All that follows from a table's files."""

    footage: Footage
    drawable: np.ndarray
    needed: dict[str, Needed]

    def numbers(self) -> np.ndarray:
        return np.concatenate([each.numbers for each in self.needed.values()])


@dataclass(frozen=True, kw_only=True)
class RecordedDataset(Dataset):
    """Its files are never opened."""

    claim: Claim
    inventory: Inventory
    recorded_digests: dict[str, str] = field(default_factory=dict)

    @property
    def companion_digests(self) -> dict[str, str]:
        return self.recorded_digests


def reading_options(config: DataConfig) -> dict[str, Any]:
    """Return those that make clips and captions of a table's rows."""
    of_the_rows = {Trait.PER_DATASET, Trait.FREE}
    names = {name for name in type(config).model_fields if of_the_rows <= set(config.traits_of(name))}
    return config.model_dump(mode="json", include={*names, *_ALSO_READ_WITH})


def _as_array(value: Any) -> np.ndarray:
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


def _in_pieces(name: str, values: Iterable[Any]) -> Iterator[tuple[str, np.ndarray]]:
    remaining = iter(values)
    pieces = iter(lambda: list(islice(remaining, _ROWS_AT_A_TIME)), [])
    return ((f"{name}.{number}", _as_array(piece)) for number, piece in enumerate(pieces))


def _from_pieces(arrays: Arrays, name: str) -> Iterator[Any]:
    count = sum(each.rpartition(".")[0] == name for each in arrays)
    for number in range(count):
        yield from json.loads(arrays[f"{name}.{number}"].tobytes())


def to_arrays(dataset: Dataset, inventory: Inventory) -> Iterator[tuple[str, np.ndarray]]:
    outline = {
        "root": str(dataset.root),
        "parts": [[len(part.clips), len(part.rejected)] for part in dataset.parts],
        "companions": [[name, each.is_cached, each.is_optional] for name, each in dataset.companions.items()],
        "companion_digests": dataset.companion_digests,
    }
    yield from {"outline": _as_array(outline), "sizes": dataset.sizes, "rows": dataset.rows}.items()
    for name in ("names", "captions", "rejected"):
        yield from _in_pieces(name, getattr(dataset, name))
    for name in ("cuts", "details", "directions"):
        yield from _in_pieces(name, getattr(dataset, name).items())
    for name, each in dataset.companions.items():
        yield from _in_pieces(f"names of {name}", each.clips.names)
    yield from _in_pieces("corrections", inventory.footage.corrections.items())
    yield from ((f"digests of {name}", digests) for name, digests in inventory.footage.digests.items())
    yield "drawable", inventory.drawable
    for kind, needed in inventory.needed.items():
        yield from {kind: needed.numbers, f"clips of {kind}": needed.clips}.items()


def _outline(arrays: Arrays) -> dict[str, Any]:
    return dict(json.loads(arrays["outline"].tobytes()))


def inventory_of(arrays: Arrays) -> Inventory:
    files = [CLIPS, *(name for name, *_ in _outline(arrays)["companions"])]
    digests = {name: arrays[f"digests of {name}"] for name in files}
    needed = {kind: Needed(arrays[kind], arrays[f"clips of {kind}"]) for kind in ENTRY_KINDS}
    return Inventory(Footage(digests, dict(_from_pieces(arrays, "corrections"))), arrays["drawable"], needed)


def _cut(start: list | None, end: list | None, crop: list[int] | None) -> Cut:
    sides: Any = tuple(crop) if crop else None
    return Cut(Moment(*start) if start else None, Moment(*end) if end else None, sides)


def _parts(counts: list[list[int]], rejected: list[tuple[str, str]], config: DataConfig) -> Iterator[Part]:
    first, left_out = 0, iter(rejected)
    for (clips, lost), own, entry in zip(counts, config.each_dataset(), config.datasets, strict=False):
        yield Part(own, range(first, first + clips), list(islice(left_out, lost)), part_settings(own, entry))
        first += clips


def from_arrays(arrays: Arrays, claim: Claim, config: DataConfig) -> RecordedDataset:
    """The config must have the claim's datasets."""
    outline, rejected = _outline(arrays), [(name, reason) for name, reason in _from_pieces(arrays, "rejected")]
    dataset = RecordedDataset(
        root=as_place(outline["root"]),
        names=list(_from_pieces(arrays, "names")),
        captions=list(_from_pieces(arrays, "captions")),
        sizes=arrays["sizes"],
        rows=arrays["rows"],
        rejected=rejected,
        cuts={clip: _cut(*cut) for clip, cut in _from_pieces(arrays, "cuts")},
        details={clip: Details(tuple(texts), *rest) for clip, (texts, *rest) in _from_pieces(arrays, "details")},
        directions={clip: Directions(a, b, tuple(rest)) for clip, (a, b, rest) in _from_pieces(arrays, "directions")},
        parts=tuple(_parts(outline["parts"], rejected, config)),
        claim=claim,
        inventory=inventory_of(arrays),
        recorded_digests=outline["companion_digests"],
    )
    companions = {}
    for name, is_cached, is_optional in outline["companions"]:
        files = replace(dataset, names=list(_from_pieces(arrays, f"names of {name}")))
        companions[name] = Companion(files, is_cached=is_cached, is_optional=is_optional)
    return replace(dataset, companions=companions)
