"""Cuts and fades, by PySceneDetect. Frames are scored once; its detectors then run on the stored scores."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
from scenedetect import FrameTimecode
from scenedetect.detectors import AdaptiveDetector, ThresholdDetector
from scipy import ndimage

from mindone_opensora.config.preparation import ScenesConfig
from mindone_opensora.media.source import DEFAULT_RATE

_WINDOW = 2
_REPEAT_CHANGE = 1.0
_NOISY_REPEAT_CHANGE = 3.0  # of a repeat that was compressed anew; it counts as one only between far larger steps
_LONGEST_HOLD = 0.55  # seconds; a picture that is shown for longer stands still
_SLIDE_SECONDS, _SLIDE_CHANGE = 0.18, 35  # pictures that are held so long and differ so much are unrelated
_FADE_SLOPE = 8  # levels of brightness in a second
_LONGEST_RAMP = 3  # seconds


def _at(frame: int) -> FrameTimecode:
    """The detectors only count frames. Times come from the file, whose rate may vary."""
    return FrameTimecode(int(frame), 1.0)


class _FromScores(AdaptiveDetector):
    """Is handed each frame's score in place of the frame."""

    def _calculate_frame_score(self, timecode: FrameTimecode, frame_img: Any) -> float:
        return float(frame_img)


def _near(mask: np.ndarray, reach: int) -> np.ndarray:
    return np.flatnonzero(ndimage.binary_dilation(mask, iterations=reach))


def across_holds(scores: np.ndarray, rate: float) -> np.ndarray:
    """The scores, where those of a held picture's repeats have given way to the steps around them."""
    if not len(scores):
        return scores
    padded = np.pad(scores, 1, "maximum")  # so that the first and the last picture can be held too
    around = ndimage.grey_closing(padded, max(int(rate * _LONGEST_HOLD), 1), mode="nearest")[1:-1]
    is_repeat = (scores < _REPEAT_CHANGE) | (scores < np.minimum(around / 2.5, _NOISY_REPEAT_CHANGE))
    return np.where(is_repeat & (around >= _REPEAT_CHANGE), around, scores)


def hard_cuts(changes: np.ndarray, config: ScenesConfig, times: np.ndarray | None = None) -> list[int]:
    """The frame at which each new shot begins. `changes[i]` compares frame i with frame i + 1."""
    times = np.arange(len(changes) + 2) / DEFAULT_RATE if times is None else times
    # Cartoons, screen recordings and footage whose rate was raised show each picture several times. Beside those
    # repeats every step would look like a cut, so steps are compared with steps.
    steps = np.flatnonzero(across_holds(changes, 1 / np.median(np.diff(times))) == changes)
    if not len(steps):
        return []
    # The detector needs scores on both sides of a cut, which the file's ends lack.
    scores = np.pad(changes[steps], _WINDOW, "median", stat_length=2 * _WINDOW + 1)
    detector = _FromScores(config.cut_ratio, 0, _WINDOW, config.min_cut_change)
    worth_showing = _near(scores >= config.min_cut_change, _WINDOW)
    cuts = [cut.frame_num for at in worth_showing for cut in detector.process_frame(_at(at), scores[at])]
    # In a slide show all steps are alike, and all are cuts.
    shown = np.diff(times[[0, *(steps + 1), -1]])
    is_slide = (np.maximum(shown[:-1], shown[1:]) > _SLIDE_SECONDS) & (changes[steps] >= _SLIDE_CHANGE)
    slides = steps[is_slide & (changes[steps] >= config.min_cut_change)]
    return sorted({int(step) + 1 for step in (*(steps[cut - _WINDOW] for cut in cuts), *slides)})


def _black_runs(brightness: np.ndarray, level: int) -> Iterator[tuple[int, int]]:
    padded = np.pad(brightness, 1, constant_values=255)  # so that black at either end is a fade too
    worth_showing = _near(padded < level, 1)

    def ends(bias: int) -> list[int]:
        detector = ThresholdDetector(level, min_scene_len=0, fade_bias=bias)
        return [cut.frame_num - 1 for at in worth_showing for cut in detector.process_frame(_at(at), padded[at])]

    return zip(ends(-1), ends(1), strict=True)


def fading(brightness: np.ndarray, times: np.ndarray, level: int) -> np.ndarray:
    """Which frames are black, or on the way into or out of black."""

    def ramp(start: int, step: int) -> int:
        at = start
        while 0 <= at + step < len(brightness) and 0 <= at < len(brightness):
            is_rising = brightness[at + step] - brightness[at] > _FADE_SLOPE * abs(times[at + step] - times[at])
            if not is_rising or abs(times[at] - times[start]) > _LONGEST_RAMP:
                break
            at += step
        return at

    mask = np.zeros(len(brightness), bool)
    for first, stop in _black_runs(brightness, level):
        mask[ramp(first - 1, -1) + 1 : ramp(stop, 1)] = True
    return mask


def scenes(cuts: list[int], is_fading: np.ndarray) -> Iterator[tuple[int, int]]:
    """Ranges that cover all frames. Each is one shot or one fade."""
    fade_ends = np.flatnonzero(np.diff(is_fading)) + 1
    return pairwise(sorted({0, *(cut for cut in cuts if not is_fading[cut]), *fade_ends.tolist(), len(is_fading)}))


def divide(first: int, stop: int, times: np.ndarray, max_seconds: float) -> Iterator[tuple[int, int]]:
    """Parts of like duration that cover the range. Each may exceed `max_seconds` by less than a frame."""
    count = min(max(int(np.ceil((times[stop] - times[first]) / max_seconds - 1e-6)), 1), stop - first)
    marks = np.linspace(times[first], times[stop], count + 1)[1:-1]
    return pairwise(sorted({first, *np.searchsorted(times, marks - 1e-6).tolist(), stop}))
