"""A table whose rows are directed in each of the possible ways."""

import numpy as np
from PIL import Image

from tests.made_clips import numbered_frames, write_video

ROWS = (
    "path,text,control,mask,references",
    "0.mp4,a cat,pose.mp4,,tall.png",
    "1.mp4,a dog,,moving.mp4,tall.png;wide.png",
    "2.mp4,a fox,,,",
    "3.mp4,an owl,,,wide.png",
    "4.mp4,a bee,pose.mp4,still.png,",
)


def moving_mask(frames, height=48, width=64):
    """A white band of 16 columns, which begins at column 2i in frame i."""
    column = np.arange(width) - 2 * np.arange(frames)[:, None] % (width - 16)
    return np.broadcast_to(
        np.uint8(255) * ((column >= 0) & (column < 16))[:, None, :, None], (frames, height, width, 3)
    )


def write_directed(folder, rows=ROWS, frames=11):
    folder.mkdir(exist_ok=True)
    rng = np.random.default_rng(0)
    for number in range(5):
        write_video(folder / f"{number}.mp4", numbered_frames(frames, first=7 * number), rate=16)
    write_video(folder / "pose.mp4", numbered_frames(frames)[:, ::-1], rate=30)
    write_video(folder / "moving.mp4", moving_mask(frames), rate=16)
    Image.fromarray(moving_mask(1)[0].copy()).save(folder / "still.png")
    for name, size in (("tall", (40, 17)), ("wide", (24, 90))):
        Image.fromarray(rng.integers(256, size=(*size, 3), dtype=np.uint8)).save(folder / f"{name}.png")
    (folder / "table.csv").write_text("\n".join(rows))
    return str(folder / "table.csv")
