"""Writes samples as MP4, GIF or PNG."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace
from PIL import Image

from mindone_opensora.base.errors import UserError, overflow_remedy
from mindone_opensora.base.files import atomic_path, write_text

_BT709 = 1  # as FFmpeg numbers it among colour spaces, primaries and transfer curves
# With AVX-512, x264's rate control otherwise reads stale memory, and the same frames give different files.
_X264 = {"crf": "14", "x264-params": "cpu-independent=1"}
_SHORTEST_GIF_DELAY_CS = 2  # browsers slow anything shorter down to 10


def to_pixels(x: np.ndarray, dtype_option: str = "vae_dtype") -> np.ndarray:
    """Floats [C, T, H, W] in -1..1 to uint8 [T, H, W, C]."""
    if np.isnan(x).any():
        raise UserError("The VAE's decoded video holds NaN.", overflow_remedy(dtype_option))
    levels = (np.clip(x.astype(np.float32, copy=False), -1, 1) + 1) * 127.5 + 0.5
    return np.moveaxis(levels, 0, -1).astype(np.uint8, order="C")


def _write_mp4(path: Path, frames: np.ndarray, fps: float) -> None:
    height, width = frames.shape[1:3]
    with av.open(f"file:{path.absolute()}", "w", format="mp4", options={"movflags": "+faststart"}) as container:
        stream = container.add_stream("libx264", rate=Fraction(fps).limit_denominator(1001), options=_X264)
        codec = stream.codec_context
        codec.height, codec.width = height, width
        # 4:2:0 plays everywhere, but cannot hold an odd size.
        codec.pix_fmt = pixel_format = "yuv444p" if height % 2 or width % 2 else "yuv420p"
        codec.colorspace = codec.color_primaries = codec.color_trc = _BT709
        codec.color_range = ColorRange.MPEG
        for pixels in frames:
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")
            frame = frame.reformat(
                format=pixel_format, dst_colorspace=Colorspace.ITU709, dst_color_range=ColorRange.MPEG
            )
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def _write_gif(path: Path, frames: np.ndarray, fps: float) -> None:
    # Delays are whole centiseconds. Rounding the running time, not each delay, keeps the total right.
    starts = np.rint(np.arange(len(frames) + 1) * max(100 / fps, _SHORTEST_GIF_DELAY_CS))
    first, *rest = (Image.fromarray(frame) for frame in frames)
    delays = [int(delay) * 10 for delay in np.diff(starts)]
    first.save(path, save_all=True, append_images=rest, duration=delays if rest else delays[0], loop=0)


def _write_png(path: Path, frames: np.ndarray, fps: float) -> None:
    Image.fromarray(frames[0]).save(path)


def write_clip(path: Path, frames: np.ndarray, fps: float) -> None:
    """Write uint8 [T, H, W, 3] in the format that the suffix names."""
    if frames.dtype != np.uint8 or frames.ndim != 4 or frames.shape[-1] != 3 or not frames.size:
        raise ValueError(f"expected uint8 [T, H, W, 3], got {frames.dtype} {frames.shape}")
    writer = {".mp4": _write_mp4, ".gif": _write_gif, ".png": _write_png}.get(path.suffix.lower())
    if writer is None or (writer is _write_png and len(frames) > 1):
        raise UserError(f"Cannot save {len(frames)} frames as {path}.", "Use .mp4 or .gif, or .png for one frame.")
    if not 0.01 <= fps <= 1000:
        raise UserError(f"Cannot save {path} at {fps} frames per second.", "Choose a rate from 0.01 to 1000.")
    try:
        with atomic_path(path) as temporary:
            writer(temporary, frames, fps)
    except (OSError, av.FFmpegError) as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.", "Check the folder and its free space.") from error


def _write_ffv1(path: Path, frames: np.ndarray, fps: int) -> None:
    with av.open(f"file:{path.absolute()}", "w", format="matroska") as container:
        stream = container.add_stream("ffv1", rate=fps)
        assert isinstance(stream, av.VideoStream)
        stream.height, stream.width, stream.pix_fmt = *frames.shape[1:3], "bgr0"
        for pixels in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")))
        container.mux(stream.encode())


def write_lossless(stem: Path, frames: np.ndarray) -> Path:
    """Write a file that is read back with exactly these pixels."""
    path, writer = (
        (stem.with_suffix(".png"), _write_png) if len(frames) == 1 else (stem.with_suffix(".mkv"), _write_ffv1)
    )
    with atomic_path(path, durable=False) as temporary:
        writer(temporary, frames, 24)
    return path


def write_numbered(folder: Path, number: int, frames: np.ndarray, fps: float, caption: str) -> None:
    """NNN.mp4, or NNN.png for one frame, with its caption in NNN.txt."""
    write_clip(folder / f"{number:03d}.{'mp4' if len(frames) > 1 else 'png'}", frames, fps)
    write_text(folder / f"{number:03d}.txt", caption + "\n")
