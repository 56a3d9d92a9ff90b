"""Turns a file's scores into clips, and says which of them are not worth training on."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mindone_opensora.config.preparation import FiltersConfig, PrepareConfig
from mindone_opensora.preparation import scenes
from mindone_opensora.preparation.analysis import Analysis
from mindone_opensora.preparation.borders import common_crop
from mindone_opensora.preparation.duplicates import NearHashes, motion_profile, move_alike
from mindone_opensora.preparation.footage import Footage
from mindone_opensora.preparation.measure import picture_file
from mindone_opensora.preparation.neighbours import neighbourhoods
from mindone_opensora.preparation.target import Target

MAX_CLIPS = 1_000_000


@dataclass(slots=True)
class Clip:
    footage: Footage
    scene: int  # the frame at which it begins, which the parts of a divided scene share
    start: float | None  # both None for an image
    end: float | None
    crop: list[int] | None
    size: tuple[int, int, int]  # the frames that training finds, and the height and width after the crop
    rate: float  # of its file
    scores: dict[str, float]
    hash: int
    profile: np.ndarray | None
    folder: Path
    sampled: list[int]  # frames that have a stored picture
    reason: str = ""  # why it is dropped
    score: float | None = None
    detail: str = ""

    @property
    def label(self) -> str:
        return self.footage.name + ("" if self.start is None else f" at {self.start:.2f} s")

    def pictures(self, most: int) -> list[Path]:
        """Evenly spaced ones."""
        count = min(most, len(self.sampled))
        chosen = (self.sampled[(2 * index + 1) * len(self.sampled) // (2 * count)] for index in range(count))
        return [picture_file(self.folder, frame) for frame in chosen]

    def drop(self, reason: str, score: float | None, detail: str) -> None:
        self.reason, self.score, self.detail = reason, score, detail


def _samples_in(analysis: Analysis, first: int, stop: int) -> np.ndarray:
    return analysis.samples[slice(*np.searchsorted(analysis.samples["frame"], [first, stop]))]


def _motions(analysis: Analysis, first: int, stop: int) -> np.ndarray:
    own = analysis.frames["motion"][first:stop][: -analysis.lag]  # the last ones are compared with the next clip
    return scenes.across_holds(own, analysis.rate)


def _scores(analysis: Analysis, first: int, stop: int, times: np.ndarray) -> dict[str, float]:
    """A score that a very short clip has no frames for is left out."""
    frames = analysis.frames[first:stop]
    is_one_picture = len(frames) == 1 and not analysis.is_still
    values = {
        "seconds": np.array([] if analysis.is_still else [times[stop] - times[first]]),
        "brightness": frames["brightness"],
        "motion": np.zeros(1) if is_one_picture else _motions(analysis, first, stop),
        "sharpness": _samples_in(analysis, first, stop)["sharpness"],
    }
    return {name: round(float(np.median(each)), 3) for name, each in values.items() if len(each)}


def _judge(clip: Clip, config: PrepareConfig, min_seconds: float) -> None:
    for reason, name, least in (
        ("too short", "seconds", min_seconds),
        ("frozen", "motion", config.filters.min_motion),
        ("blurred", "sharpness", config.filters.min_sharpness),
    ):
        if clip.scores.get(name, least) < least:
            return clip.drop(reason, clip.scores[name], f"min_{name} is {least:g}")
    if clip.scores.get("motion", 0) > config.filters.max_motion:
        clip.drop("frantic", clip.scores["motion"], f"max_motion is {config.filters.max_motion:g}")


def clips_of(footage: Footage, analysis: Analysis, config: PrepareConfig, target: Target | None) -> Iterator[Clip]:
    """Clips that cover the whole file, the dropped ones among them."""
    frames, level = analysis.frames, config.filters.min_brightness
    times = np.concatenate([[0], frames["end"]])
    is_fading = scenes.fading(frames["brightness"], times, level)
    cuts = scenes.hard_cuts(frames["change"][:-1], config.scenes, times)
    min_seconds = 0 if target and target.decides_shortest else config.scenes.min_seconds
    for scene, scene_stop in scenes.scenes(cuts, is_fading):
        samples, crop = _samples_in(analysis, scene, scene_stop), None
        if config.scenes.crop_borders and len(samples):
            crop = common_crop(samples["box"], samples["straight"], analysis.height, analysis.width)
        x0, x1, y0, y1 = crop or (0, analysis.width, 0, analysis.height)
        if target and not is_fading[scene]:
            parts = target.divide(scene, scene_stop, times, (y1 - y0, x1 - x0))
        else:
            parts = scenes.divide(scene, scene_stop, times, np.inf if is_fading[scene] else config.scenes.max_seconds)
        for first, stop in parts:
            length = target.length(first, stop, times, analysis.rate) if target else stop - first
            clip = Clip(
                footage,
                scene,
                start=None if analysis.is_still else float(times[first]),
                end=None if analysis.is_still else float(times[stop]),
                crop=crop,
                size=(length, y1 - y0, x1 - x0),
                rate=analysis.rate,
                scores=_scores(analysis, first, stop, times),
                hash=analysis.look(first, stop),
                profile=motion_profile(_motions(analysis, first, stop)),
                folder=analysis.folder,
                sampled=_samples_in(analysis, first, stop)["frame"].tolist(),
            )
            if is_fading[scene]:
                darkest = round(float(frames["brightness"][first:stop].min()), 3)
                clip.drop("black", darkest, f"min_brightness is {level}; a fade to or from black goes with it")
            else:
                _judge(clip, config, min_seconds)
            yield clip


def drop_unsuited(clips: Sequence[Clip], target: Target) -> None:
    kept = [clip for clip in clips if not clip.reason]
    for number, (reason, detail) in target.objections([clip.size for clip in kept]).items():
        kept[number].drop(reason, None, detail)


def _drop_later_copies(clips: Sequence[Clip], distance: int) -> None:
    seen = NearHashes(distance)
    for number, clip in enumerate(clips):
        for bits, other in ((bits, clips[index]) for bits, index in seen.near(clip.hash)):
            # Before a fixed camera all parts of a scene look alike, and dropping them would cut it short.
            if (other.footage, other.scene) != (clip.footage, clip.scene) and move_alike(clip.profile, other.profile):
                clip.drop("duplicate", bits, f"like {other.label}")
                break
        else:
            seen.add(clip.hash, number)


def drop_duplicates(
    clips: Sequence[Clip], config: FiltersConfig, edited: Collection[str], used: Collection[str]
) -> None:
    """Of clips that look alike, the largest and then the sharpest stays.

    `edited` and `used` name files. A new copy must not undo the user's work, nor change the split for nothing.
    """
    if config.duplicate_distance < 0:
        return

    def rank(clip: Clip) -> tuple[bool, int, bool, float]:
        _, height, width = clip.size
        name = clip.footage.name
        return name not in edited, -height * width, name not in used, -clip.scores.get("sharpness", 0)

    kept = sorted((clip for clip in clips if not clip.reason), key=rank)
    for kind in ([clip for clip in kept if clip.start is None], [clip for clip in kept if clip.start is not None]):
        for numbers in neighbourhoods([clip.hash for clip in kind], config.duplicate_distance):
            _drop_later_copies([kind[number] for number in numbers], config.duplicate_distance)
