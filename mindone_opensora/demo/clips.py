"""The demo's footage, and the judge that reads colour and motion back from pixels."""

import csv
import io
from collections.abc import Iterable, Iterator
from itertools import product
from pathlib import Path

import numpy as np

from mindone_opensora.base.files import write_text
from mindone_opensora.media.write import write_clip

FRAMES, SIDE, FPS = 9, 32, 8
COLOURS = {"red": (230, 40, 40), "green": (40, 210, 60), "blue": (50, 90, 240), "yellow": (235, 220, 40)}
COLOURS["white"] = (230, 230, 230)
DIRECTIONS = {"left": (0, -1), "right": (0, 1), "up": (-1, 0), "down": (1, 0)}  # rows, columns
BACKGROUND = 20
RADIUS, TRAVEL = 5.5, 16.0
Prompts = dict[str, tuple[str, str]]
ALL_PROMPTS = {f"a {colour} ball moving {way}": (colour, way) for colour, way in product(COLOURS, DIRECTIONS)}
# Only the VAE sees white, which leaves a colour for a LoRA to teach the model.
PROMPTS = {prompt: (colour, way) for prompt, (colour, way) in ALL_PROMPTS.items() if colour != "white"}
Clip = tuple[np.ndarray, str]  # pixels and caption


def draw_clip(colour: str, direction: str, rng: np.random.Generator) -> np.ndarray:
    heading = np.array(DIRECTIONS[direction])
    room = (SIDE - 1) / 2 - RADIUS - np.abs(heading) * TRAVEL / 2
    middle = (SIDE - 1) / 2 + rng.uniform(-room, room)
    return draw_ball(colour, middle + np.linspace(-0.5, 0.5, FRAMES)[:, None] * TRAVEL * heading)


def draw_ball(colour: str, centres: np.ndarray) -> np.ndarray:
    distance = np.linalg.norm(np.indices((SIDE, SIDE)).transpose(1, 2, 0) - centres[:, None, None], axis=-1)
    cover = np.clip(RADIUS + 0.5 - distance, 0, 1)[..., None]
    return np.round(BACKGROUND + cover * (np.array(COLOURS[colour]) - BACKGROUND)).astype(np.uint8)


def captioned_clips(prompts: Prompts, each: int, rng: np.random.Generator) -> Iterator[Clip]:
    for (prompt, (colour, direction)), _ in product(prompts.items(), range(each)):
        yield draw_clip(colour, direction, rng), prompt


def stills(prompts: Prompts, each: int, rng: np.random.Generator) -> Iterator[Clip]:
    for pixels, caption in captioned_clips(prompts, each, rng):
        yield pixels[[rng.integers(FRAMES)]], caption


def write_dataset(folder: Path, clips: Iterable[Clip]) -> Path:
    rows = [("path", "text")]
    for number, (pixels, caption) in enumerate(clips):
        rows.append((f"{number:04d}.{'mp4' if len(pixels) > 1 else 'png'}", caption))
        write_clip(folder / rows[-1][0], pixels, FPS)
    table = io.StringIO()
    csv.writer(table, lineterminator="\n").writerows(rows)
    write_text(folder / "clips.csv", table.getvalue())
    return folder / "clips.csv"


def judge(pixels: np.ndarray) -> tuple[str, str] | None:
    """The colour and direction of a clip [T, H, W, 3]; None unless it shows one ball-sized thing that clearly moves."""
    lit = pixels.max(-1) > 110
    area = lit.sum((1, 2)) / (np.pi * RADIUS**2)
    if area.min() < 0.4 or area.max() > 2:
        return None
    points = [np.argwhere(frame) for frame in lit]
    if max(np.sqrt(frame.var(0).sum()) for frame in points) > 1.2 * RADIUS:
        return None
    centres = np.array([frame.mean(0) for frame in points])
    travel = np.polyfit(np.linspace(0, 1, len(centres)), centres, 1)[0]
    direction = max(DIRECTIONS, key=lambda name: travel @ DIRECTIONS[name])
    seen = pixels[lit].mean(0)
    errors = {name: np.linalg.norm(seen - value) for name, value in COLOURS.items()}
    colour = min(errors, key=errors.__getitem__)
    if np.abs(travel).max() < max(TRAVEL / 2, 2 * np.abs(travel).min()) or errors[colour] > 80:
        return None
    return colour, direction
