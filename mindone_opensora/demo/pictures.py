"""The demo's contact sheet and loss plot."""

from collections.abc import Container, Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from mindone_opensora.base.files import atomic_path


def _save(figure: Figure, path: Path) -> None:
    with atomic_path(path) as temporary:
        figure.savefig(temporary, dpi=100)


def contact_sheet(path: Path, clips: Mapping[str, np.ndarray], wrong: Container[str]) -> None:
    """One strip of frames for each title, in two columns. The titles in `wrong` are red."""
    figure = Figure(figsize=(10, 0.42 * len(clips)), layout="constrained")
    for axes, (title, pixels) in zip(figure.subplots(len(clips) // 2, 2).T.flat, clips.items(), strict=True):
        spaced = np.pad(pixels, ((0, 0), (0, 0), (0, 2), (0, 0)), constant_values=255)
        axes.imshow(np.hstack(list(spaced)), interpolation="nearest")
        axes.set_title(title, fontsize=9, loc="left", pad=2, color="crimson" if title in wrong else "black")
        axes.set_axis_off()
    _save(figure, path)


def loss_plot(path: Path, losses: Mapping[str, Sequence[float]]) -> None:
    figure = Figure(figsize=(10, 3), layout="constrained")
    for axes, (title, values) in zip(figure.subplots(1, len(losses)), losses.items(), strict=True):
        axes.semilogy(np.arange(1, len(values) + 1), values, linewidth=0.7)
        axes.set(title=title, xlabel="step", ylabel="loss")
    _save(figure, path)
