"""The noise levels on which distilled models are sampled, and the names of the published ones."""

import math
import re
import unicodedata
from itertools import pairwise
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict

from mindone_opensora.config.section import spelt_as

if TYPE_CHECKING:
    import numpy as np

USUAL_SHIFT = 5.0
MAX_LEVELS = 1000
_Level = TypeVar("_Level", float, "np.ndarray")
Transition = Literal["euler", "renoise"]


def shifted(level: _Level, shift: float) -> _Level:
    return shift * level / (1 + (shift - 1) * level)


def even_levels(steps: int, shift: float) -> tuple[float, ...]:
    return tuple(min(shifted(1 - step / steps, shift), 1.0) for step in range(steps))


def _as_words(value: Any) -> Any:
    """People paste lists from code and from ComfyUI, with their commas and brackets."""
    if not isinstance(value, str | list | tuple):
        return [value] if type(value) in (int, float) else value
    words = [value] if isinstance(value, str) else value
    text = unicodedata.normalize("NFKC", " ".join(map(str, words)))
    if re.fullmatch(r"1(,0+)?([\s;]+0,\d+)+([\s;]+0)?|0,\d+([\s;]+0,\d+)*([\s;]+0)?", text.strip()):
        text = text.replace(",", ".")
    return re.findall(r"[^\s,;\[\]()]+", text)


def _falling(levels: tuple[float, ...]) -> tuple[float, ...]:
    levels = levels[:-1] if levels and levels[-1] == 0 else levels  # at which every schedule ends
    if not 0 < len(levels) <= MAX_LEVELS:
        raise ValueError(f"it needs 1 to {MAX_LEVELS} noise levels above 0")
    if not all(0 < level <= 1 for level in levels):
        raise ValueError("noise levels lie between 0 and 1; shift timesteps first, and divide them by 1000")
    if any(later >= earlier for earlier, later in pairwise(levels)):
        raise ValueError("each noise level must be lower than the one before")
    return levels


Levels = Annotated[tuple[float, ...], BeforeValidator(_as_words), AfterValidator(_falling)]


class FewSteps(BaseModel):
    """A student's run and its files store this."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    name: str
    sigmas: Levels
    sampler: Transition = "euler"
    shift: float = USUAL_SHIFT  # with which another number of steps is spaced
    halves_steps: bool = False  # between two experts; or else the model's own boundary holds

    @property
    def high_steps(self) -> int:
        return math.ceil(len(self.sigmas) / 2)

    @property
    def boundary(self) -> float:
        """A level between the last of the high-noise expert and the first of the other."""
        return sum((*self.sigmas, 0)[self.high_steps - 1 : self.high_steps + 1]) / 2

    def describe(self) -> str:
        return f"{self.sampler} on the noise levels {', '.join(f'{level:.4g}' for level in self.sigmas)}"


_RCM = tuple(slope / (1 + slope) for slope in (80, *map(math.tan, (1.5, 1.4, 1.0))))
SCHEDULES = {
    each.name: each
    for each in (
        FewSteps(name="lightx2v", sigmas=even_levels(4, USUAL_SHIFT), halves_steps=True),
        FewSteps(name="lightning", sigmas=even_levels(4, USUAL_SHIFT), halves_steps=True),
        FewSteps(name="self-forcing", sigmas=even_levels(4, USUAL_SHIFT), sampler="renoise"),
        FewSteps(name="fastwan", sigmas=(1, 0.757, 0.522), sampler="renoise", shift=8),
        FewSteps(name="causvid", sigmas=(1, 0.757, 0.522), sampler="renoise", shift=8),
        FewSteps(name="rcm", sigmas=_RCM, sampler="renoise"),
    )
}
_EXPECTED = f"it should be noise levels, or one of {', '.join(SCHEDULES)}"


def levels_or_name(value: Any) -> list[float] | str | None:
    """Validate the option `sigmas` of `sample`."""
    words = _as_words(value)
    if words is None or words in (["None"], ["null"]):
        return None
    if not isinstance(words, list):
        raise ValueError(_EXPECTED)
    if (name := spelt_as("-".join(map(str, words)).replace("_", "-"), SCHEDULES)) in SCHEDULES:
        return str(name)
    try:
        levels = tuple(map(float, words))
    except ValueError:
        raise ValueError(_EXPECTED) from None
    return list(_falling(levels))
