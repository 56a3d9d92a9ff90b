"""Shows that a VACE branch that is started here learns to follow outlines, and that other outlines do not pass.

python tools/check_control.py FOLDER    # needs the `bench` extra, and runs from a checkout

The footage has balls on straight paths, and its captions name only the colour. As in check_wan.py, diffusers trains a
tiny VAE. A plain model learns the footage, and then its new branch learns from the edges that `train` finds in it.
A stage whose result is in FOLDER is not run again. The two pictures of docs/control.md are written there too.
"""

import sys
from pathlib import Path

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).parents[1]))

from mindone_opensora import Pipeline, save_video
from mindone_opensora.conditioning.made_controls import filtered, made_control
from mindone_opensora.demo import clips
from mindone_opensora.media.transforms import normalise
from mindone_opensora.media.write import to_pixels
from tools import check_wan

CLIPS, VAE_STEPS, STEPS, SAMPLES = 768, 3000, 2000, 100
COLOURS = sorted({colour for colour, _ in clips.PROMPTS.values()})
MOST_PIXELS_OFF = 3.0  # in any frame, of a ball that is 11 across


def drawn_path(rng: np.random.Generator) -> np.ndarray:
    """Return the ball's row and column in each frame."""
    while True:
        first, last = rng.uniform(clips.RADIUS, clips.SIDE - 1 - clips.RADIUS, (2, 2))
        if np.linalg.norm(last - first) > clips.TRAVEL / 2:
            return np.linspace(first, last, clips.FRAMES)


def follows(video: np.ndarray, path: np.ndarray) -> bool:
    """Whether every frame shows about one ball's worth of light, in the right place."""
    for frame, centre in zip(video, path, strict=True):
        points = np.argwhere(frame.max(-1) > 110)
        if not 0.6 < len(points) / (np.pi * clips.RADIUS**2) < 1.5:
            return False
        if np.linalg.norm(points.mean(0) - centre) > MOST_PIXELS_OFF:
            return False
    return True


def for_the_vae(rng: np.random.Generator, count: int) -> torch.Tensor:
    """A real VAE knows line drawings too."""
    balls = [clips.draw_ball(rng.choice(COLOURS), drawn_path(rng)) for _ in range(count)]
    return torch.from_numpy(normalise(np.stack([filtered(b, "edges") if rng.random() < 0.1 else b for b in balls])))


def train(folder: Path) -> None:
    table, rng = folder / "clips/clips.csv", np.random.default_rng(2)
    if not (folder / "pipeline/model_index.json").exists():
        check_wan.make_pipeline(folder / "pipeline", np.random.default_rng(0), draw=for_the_vae, vae_steps=VAE_STEPS)
    if not table.exists():
        balls = (
            (clips.draw_ball(colour, drawn_path(rng)), f"a {colour} ball") for colour in rng.choice(COLOURS, CLIPS)
        )
        clips.write_dataset(table.parent, balls)
    options = f"--train_steps {STEPS} --start_learning_rate 3e-3"
    check_wan.train_on(table, folder, "model", options)
    options += f" --pretrained_model_path {folder / 'model'} --new_branch_layers 0 2 4 --made_controls edges"
    check_wan.train_on(table, folder, "branch", options)


def save_rows(videos: list[np.ndarray], path: Path) -> None:
    """Each video is a row of its frames."""
    framed = np.pad(np.stack(videos), ((0, 0), (0, 0), (1, 1), (1, 1), (0, 0)), constant_values=255)
    save_video(np.concatenate([np.concatenate(video, 1) for video in framed]).repeat(2, 0).repeat(2, 1), path)


def main(folder: Path) -> None:
    train(folder)
    clip, rng = clips.draw_clip("yellow", "right", np.random.default_rng(0)), np.random.default_rng(5)
    made = [
        to_pixels(made_control(clip, kind, rng).video) for kind in ("edges", "grey", "inpaint", "outpaint", "extend")
    ]
    save_rows([clip, *made], folder / "made-controls.png")

    rng = np.random.default_rng(3)
    paths, colours = [drawn_path(rng) for _ in range(SAMPLES)], rng.choice(COLOURS, SAMPLES)
    outlines = [filtered(clips.draw_ball("white", path), "edges") for path in paths]
    pipeline = Pipeline.from_pretrained(folder / "branch", keep_text_encoder=True)
    prompts, options = (
        [f"a {colour} ball" for colour in colours],
        check_wan.SAMPLING | {"batch_size": 20, "negative_prompt": ""},
    )
    trials = {
        "its own outlines": {"video": outlines},
        "shuffled outlines": {"video": outlines[1:] + outlines[:1]},
        "no control": {"conditioning_scale": 0},
    }
    for name, given in trials.items():
        videos = pipeline(prompts, progress_bar=False, **options, **given)
        print(f"With {name}, {sum(map(follows, videos, paths))} of {SAMPLES} samples follow the path.")
        if name == "its own outlines":
            save_rows([each[place] for place in range(2) for each in (outlines, videos)], folder / "control.png")


if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    main(Path(sys.argv[1]).resolve())
