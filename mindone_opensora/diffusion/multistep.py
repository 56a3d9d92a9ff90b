"""The solver of `fast`: an Adams method of order 2 that is as stable as Euler's.

Strong guidance makes the flow stiff: a long step overshoots, and the next flow points back. Adams-Bashforth takes the
flow's slope from the step before, which amplifies that zigzag, and a corrector amplifies it more. A slope over two
steps does not see the zigzag, so the steps may be twice as long. With even steps the weights are 5/4, 0 and -1/4.

Divided by signal + noise, the latents of any process lie on the straight path from data to noise. The solver works on
that path, where `level` is the share of noise.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mindone_opensora.diffusion.process import END_TIME, Process, shift_times
from mindone_opensora.diffusion.solvers import Problem, Step, where_frames

NAME = "stabilised-adams"  # in a sample's JSON; other arithmetic needs another name
_SHARE_OF_STEPS = 0.5
_FEWEST_STEPS = 8
# The path bends most at its two ends, so the steps crowd there.
_CROWDING = 1.5  # towards the data
_LEAST_SHIFT = 2.0  # towards the noise


class _Point(NamedTuple):
    level: float
    flow: np.ndarray


def fast_steps(steps: int) -> int:
    """Return how many steps stand in for that many of a family's own solver."""
    return max(math.ceil(_SHARE_OF_STEPS * steps), min(steps, _FEWEST_STEPS))


def spaced_times(process: Process, steps: int, boundary: float | None = None, start: float = 1.0) -> np.ndarray:
    """Return the time of each evaluation. One lies just below the boundary, so that no step spans two experts.

    The first lies where a family's own steps have the share `start` of their way left.
    """
    shares = (1 - np.arange(steps) / steps) ** _CROWDING
    if process.shift and process.shift < _LEAST_SHIFT:  # two shifts multiply
        shares = shift_times(END_TIME * shares, _LEAST_SHIFT / process.shift) / END_TIME
    times = process.times_at(start * shares).astype(np.float32)
    if boundary is not None and steps > 1 and boundary < times[0]:
        times[1 + np.abs(times[1:] - boundary).argmin()] = np.nextafter(np.float32(boundary), np.float32(0))
    return times


def _travel(earlier: _Point, now: _Point, end: float) -> np.ndarray:
    """Integrate the line through the two flows, from now to the end."""
    length = now.level - end
    if earlier.level == now.level:
        return length * now.flow
    slope = (now.flow - earlier.flow) / (earlier.level - now.level)
    return length * (now.flow + length / 2 * slope)


def multistep(problem: Problem, times: np.ndarray, boundary: float | None = None) -> Iterator[Step]:
    predict, process, latents, edit_ratios, new_noise = problem
    mixtures = [(float(signal), float(noise)) for signal, noise in map(process.mixture, times.tolist())] + [(1.0, 0.0)]
    scales = [signal + noise for signal, noise in mixtures]
    levels = [noise / (signal + noise) for signal, noise in mixtures]
    active, history = edit_ratios == 1, list[_Point]()
    for index, time in enumerate(times.tolist()):
        joining = (edit_ratios * END_TIME >= time) & ~active
        if joining.any():
            latents = where_frames(joining, process.add_noise(latents, new_noise(0, 0), time), latents)
        if boundary is not None and time < boundary <= times[index - 1]:
            history = []  # the other expert's flow says nothing of this one's
        active = active | joining
        flow = process.to_flow(latents, predict(latents, np.full(len(latents), time, np.float32), active), time)
        history = [_Point(old.level, where_frames(joining, flow, old.flow)) for old in history[-2:]]
        history.append(_Point(levels[index], flow))
        moved = scales[index + 1] * (latents / scales[index] + _travel(history[0], history[-1], levels[index + 1]))
        step = Step(latents, active, where_frames(active, moved, latents))
        latents = step.latents
        yield step
