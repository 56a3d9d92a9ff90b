"""Which of two experts some weights are, or are for: as our runs record it, or as people name their files."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from mindone_opensora.base.errors import UserError
from mindone_opensora.base.registry import FAMILIES
from mindone_opensora.weights.containers import WEIGHT_SUFFIXES
from mindone_opensora.weights.identify import recognise
from mindone_opensora.weights.run import SIDES, sampling_defaults
from mindone_opensora.weights.store import Weights

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+|[高低]噪")
# What may follow the expert's word in a name, and also makes up the names that trainers choose themselves.
_TECHNICAL = (
    r"(?:\d+|[abeirstv]|ep|epochs?|steps?|rank|dim|fp|bf|q|k|m|lora|model|expert|lightning|lightx|final|last"
    rf"|adapter|pytorch|weights|checkpoints?|comfy\w*|{'|'.join(FAMILIES.built_in)})"
)
# In these phrases the word describes the picture.
_ORDINARY = r"(?:poly|angle|light|key|res|resolution|quality|contrast|detail|speed|heels?|fi|five|jump|tide)"
# From the plainest form to the most doubtful, for the words of a name in lower case.
_FORMS = (
    (r"\bhigh noise|highnoise|高噪", r"\blow noise|lownoise|低噪|\btransformer 2$"),
    (rf"\b(?:high|hn)(?=$| {_TECHNICAL}\b)", rf"\b(?:low|ln)(?=$| {_TECHNICAL}\b)"),
    (
        rf"\bhigh\b(?! {_ORDINARY}\b)|\bhi?\b(?=(?: {_TECHNICAL})*$)",
        rf"\blow\b(?! {_ORDINARY}\b)|\blo?\b(?=(?: {_TECHNICAL})*$)",
    ),
)


class Naming(NamedTuple):
    sides: tuple[str, ...] = ()  # both, if the name has both
    doubt: int = 0  # the place of its form in _FORMS
    rest: str = ""  # the name without the expert's word

    @property
    def is_sure(self) -> bool:
        return len(self.sides) == 1 and self.doubt < len(_FORMS) - 1


def _words(name: str) -> str:
    stem = Path(name).stem if name.endswith(WEIGHT_SUFFIXES) else name
    return " ".join(_WORD.findall(stem)).lower()


def _naming(name: str) -> Naming:
    for doubt, forms in enumerate(_FORMS):
        if sides := tuple(side for side, form in zip(SIDES, forms, strict=True) if re.search(form, _words(name))):
            return Naming(sides, doubt, re.sub("|".join(forms), "", _words(name)))
    return Naming()


def _lora_naming(source: str) -> Naming:
    """A folder counts if it is called after an expert alone, or if the names inside it are a trainer's own."""
    is_generic = True
    for depth, name in enumerate(Path(source).parts[:-5:-1]):
        found = _naming(name)
        if not depth and found.sides:
            return found
        if found.is_sure and (is_generic or (depth == 1 and _is_generic(found.rest))):
            return found
        is_generic = is_generic and _is_generic(_words(name))
    return Naming()


def telling_name(source: str) -> str:
    """Return a file's name, after those of its folders for as long as it says no more than its expert."""
    names: list[str] = []
    for name in Path(source).parts[:-5:-1]:
        names.insert(0, name)
        found = _naming(name)
        if not _is_generic(re.sub(r"diffusion|transformer|distill", "", found.rest if found.sides else _words(name))):
            break
    return "/".join(names)


def _is_generic(words: str) -> bool:
    return all(re.fullmatch(_TECHNICAL, word) for word in words.split())


def recorded_side(weights: Weights) -> str | None:
    """Return which expert a run trained, if it trained one of two."""
    return sampling_defaults(weights).get("expert")


def _may_be_an_expert(weights: Weights) -> bool:
    stored_as = recognise(weights.shapes)
    return bool(stored_as and stored_as.expert_folders)


def side_in_name(source: str) -> str | None:
    """For a whole model. A bare `high` or `low` counts only beside the size of the released pairs."""
    name = Path(source).name
    found = _naming(name)
    return found.sides[0] if found.is_sure and (not found.doubt or "14b" in name.lower()) else None


def side_of_model(weights: Weights) -> str | None:
    if sampling_defaults(weights) or not _may_be_an_expert(weights):
        return recorded_side(weights)
    return side_in_name(weights.origin)


def sure_side(adapter: Weights) -> str | None:
    found = _lora_naming(adapter.origin)
    return recorded_side(adapter) or (found.sides[0] if found.is_sure else None)


def sides_of_loras(adapters: Sequence[Weights], usual: str) -> list[str]:
    """A LoRA that tells nothing is for the `usual` expert. Two names that differ only in a doubtful word are a pair."""
    namings, sides = [_lora_naming(adapter.origin) for adapter in adapters], []
    for adapter, own in zip(adapters, namings, strict=True):
        has_partner = any(other.rest == own.rest and other.sides not in ((), own.sides) for other in namings)
        side = sure_side(adapter) or (own.sides[0] if len(own.sides) == 1 and has_partner else None)
        if not side and set(own.sides) - {usual}:
            raise UserError(
                f"The name of {adapter.origin} leaves it open which of the two experts it is for.",
                "Put high_noise or low_noise alone in its name. In sampling, lora_path_2 is for the low-noise one.",
            )
        sides.append(side or usual)
    return sides


def refuse_both_sides(base: Weights, adapters: Sequence[Weights], remedy: str) -> None:
    """For LoRAs that go into one network."""
    if not _may_be_an_expert(base):
        return
    named = {side_of_model(base): base, **{sure_side(adapter): adapter for adapter in adapters}}
    if set(SIDES) <= named.keys():
        raise UserError(
            f"{named['high'].origin} belongs to a high-noise expert and {named['low'].origin} to a low-noise one, and "
            "they would make one network.",
            remedy,
        )
