"""Videos through PyAV: counted from their packets, and read from the keyframe before the wanted frames.

decord, which is optional, may decode them instead.
"""

import copy
import struct
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from itertools import chain
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer
from av.sidedata.sidedata import SideDataContainer
from av.video.reformatter import Interpolation, VideoReformatter
from av.video.stream import VideoStream

from mindone_opensora.base.errors import UserError
from mindone_opensora.media import colours
from mindone_opensora.media.container import Arrays, PacketIndex, index_packets, kept, kept_index, open_video, packets
from mindone_opensora.media.fields import combed_frames, deinterlaced
from mindone_opensora.media.source import COLOURS, DEINTERLACING, BadClip, check_limits, measured_rate, report_progress
from mindone_opensora.media.transforms import cv2

# SWS_BILINEAR, SWS_FULL_CHR_H_INT and SWS_ACCURATE_RND of libswscale/swscale.h; PyAV 17 has no names for the last two.
_ACCURATE = 2 | 1 << 13 | 1 << 18
_SURVEY_VERSION = 1
_LOG_CURVES = (9, 10)
_ODD_MATRICES = {8: "YCgCo", 10: "BT.2020 with constant luminance", 14: "ICtCp"}


def _decode(container: InputContainer, stream: VideoStream) -> Iterator[av.VideoFrame]:
    started = False
    for packet in chain(packets(container, stream), [None]):
        started = started or packet is None or packet.is_keyframe
        try:
            yield from stream.codec_context.decode(packet)
        except av.InvalidDataError:
            if started:  # a recording may well begin between two keyframes
                raise


def _orientation(frame: av.VideoFrame) -> tuple[bool, int, int]:
    """Whether to transpose, and then the direction of rows and of columns."""
    # In PyAV 17, `frame.side_data` makes a reference cycle that keeps the full-size frame in memory.
    matrix = SideDataContainer(frame).get("DISPLAYMATRIX")  # type: ignore[call-arg]
    if matrix is None:
        return False, 1, 1
    # The stored point (x, y) is shown at (a x + c y, b x + d y); see libavutil/display.h.
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    transposed = abs(b) > abs(a)
    down, across = (b, c) if transposed else (d, a)
    return transposed, -1 if down < 0 else 1, -1 if across < 0 else 1


def _has_alpha(frame: av.VideoFrame) -> bool:
    return any(component.is_alpha for component in frame.format.components)


class Movie:
    is_still = False

    def __init__(self, path: Path, keeps_index: bool = False) -> None:
        self.path = path
        with open_video(path) as (container, stream):
            self._index = (kept_index if keeps_index else index_packets)(path, container, stream)
        with open_video(path) as (container, stream):
            stream.codec_context.thread_type = "SLICE"  # frame threads would decode ahead of the one frame needed
            first = next(_decode(container, stream), None)
            if first is None:
                raise BadClip(path, "none of its frames can be decoded")
            pixel_shape = stream.sample_aspect_ratio or 1
            self._stored_size = (first.height, max(1, round(first.width * pixel_shape)))
            self._transposed, self._down, self._across = _orientation(first)
            self._transfer = int(stream.codec_context.color_trc)
            self._primaries = int(stream.codec_context.color_primaries)
            self._is_wide = bool(colours.conversion(self._transfer, self._primaries))
            self.remarks = self._remarks(first)
            self.corrections = [COLOURS] if self._is_wide or _has_alpha(first) else []
            self._tick = float(stream.time_base or 0)
            self._declared_rates = [float(rate) for rate in (stream.guessed_rate, stream.average_rate) if rate]
        self.height, self.width = self._stored_size[::-1] if self._transposed else self._stored_size
        check_limits(path, self.height, self.width)
        if self._index is None or first.pts != self._index.times[0] or first.interlaced_frame:
            found = (kept(path, f"frames-v{_SURVEY_VERSION}", self._survey) if keeps_index else None) or self._survey()
            self._times, self._combed = found["times"], found["combed"]
            if self._index and not np.array_equal(self._index.times, self._times):
                self._index = None  # interlaced video may have a packet for each field
        else:
            self._times, self._combed = self._index.times, np.zeros(0, bool)
        self.num_frames = len(self._times)
        if self._combed.any():
            self.remarks.append("it is interlaced, and each frame is made from its earlier field")
            self.corrections.append(DEINTERLACING)

    def keep_fields_woven(self) -> None:
        self._combed = np.zeros(0, bool)
        self.corrections = [each for each in self.corrections if each != DEINTERLACING]

    def _remarks(self, first: av.VideoFrame) -> list[str]:
        remarks = (
            [colours.TRANSPARENCY] if _has_alpha(first) and first.to_ndarray(format="rgba")[..., 3].min() < 255 else []
        )
        if conversion := colours.conversion(self._transfer, self._primaries):
            remarks.append(conversion)
        elif self._transfer in _LOG_CURVES:
            remarks.append("it is tagged as log footage, and is read without grading")
        return remarks

    def _survey(self) -> Arrays:
        """Decode the whole file, and return each frame's time and whether it is combed."""
        times: list[int | None] = []

        def timed(frame: av.VideoFrame) -> av.VideoFrame:
            times.append(frame.pts)
            check_limits(self.path, frames=len(times))
            return frame

        with open_video(self.path) as (container, stream):
            combed = combed_frames(map(timed, _decode(container, stream)))
        # Missing times, or a clock that restarts, say nothing about the rate; the declared one is then used.
        usable = None not in times and len(set(times)) == len(times)
        return {"times": np.sort(np.array(times)) if usable else np.zeros(len(times)), "combed": combed}

    def times(self) -> np.ndarray:
        if self._times[-1] == self._times[0]:
            return np.arange(self.num_frames) / self.rate(0, 0)
        return (self._times - self._times[0]) * self._tick

    def rate(self, first: int, last: int) -> float:
        seconds = float(self._times[last] - self._times[first]) * self._tick
        return measured_rate(last - first, seconds, self._tick, self._declared_rates)

    def frames(self, indices: Sequence[int]) -> Iterator[np.ndarray]:
        converter = VideoReformatter()  # a frame's own would set up the conversion anew each time
        count = 0
        with open_video(self.path) as (container, stream):
            for count, frame in enumerate(self._decoded(container, stream, indices), 1):  # noqa: B007
                yield self._upright(self._pixels(frame, converter))
        if count < len(indices):
            raise BadClip(self.path, f"frame {indices[count]} of {self.num_frames} cannot be decoded")

    def keyframes(self) -> list[int]:
        """Return the frames from which the file can be read without decoding those before."""
        if not self._index or self._combed.any():  # a combed frame needs the one before it
            return []
        return np.searchsorted(self._index.times, self._index.key_times).tolist()

    def part(self, first: int, stop: int) -> "Movie":
        """A copy that knows only these frames, so that handing it to a process costs the same for any file."""
        part = copy.copy(self)
        part._times = self._times[first:stop]
        part.num_frames = len(part._times)
        if index := self._index:
            key = int(np.searchsorted(index.key_times, index.times[first], side="right")) - 1
            keys = sorted({0, max(key - 1, 0), key})  # all that a seek aims at
            part._index = PacketIndex(part._times, index.key_times[keys], index.key_decode_times[keys])
        return part

    def small_frames(
        self, size: tuple[int, int], threads: int
    ) -> Iterator[tuple[np.ndarray, Callable[[], np.ndarray]]]:
        """Yield every frame as BGR of this width and height, with a call that makes it as `frames` would."""
        to_small, to_full, done = VideoReformatter(), VideoReformatter(), 0
        stored_size = size[::-1] if self._transposed else size

        def full(frame: av.VideoFrame) -> np.ndarray:
            return self._upright(self._pixels(frame, to_full))

        with open_video(self.path) as (container, stream):
            stream.codec_context.thread_count = threads
            for frame in self._decoded(container, stream, range(self.num_frames)):
                # Picking pixels takes a quarter of the time of averaging them, and tells cuts apart as well.
                small = to_small.reformat(frame, *stored_size, "bgr24", interpolation="POINT", threads=1)
                yield self._upright(small.to_ndarray()), partial(full, frame)
                done += 1
        if done < self.num_frames:
            raise BadClip(self.path, "some of its frames cannot be decoded")

    def _decoded(
        self, container: InputContainer, stream: VideoStream, indices: Sequence[int]
    ) -> Iterator[av.VideoFrame]:
        read: Callable[[Sequence[int]], Iterator[av.VideoFrame]] = partial(self._from_start, container, stream)
        if self._index:
            read = partial(self._by_time, container, stream, self._index)
        return deinterlaced(read, indices, self._combed) if self._combed.any() else read(indices)

    def _pixels(self, frame: av.VideoFrame, converter: VideoReformatter) -> np.ndarray:
        (height, width), is_wide = self._stored_size, self._is_wide
        # With these flags, FFmpeg 8 gives wrong colours in packed 16-bit RGB.
        layout = "rgba" if _has_alpha(frame) else "gbrp16le" if is_wide else "rgb24"
        # The usual format has a fast conversion. The general one darkens by two levels without these flags.
        usual = frame.format.name == "yuv420p" and (frame.height, frame.width) == (height, width)
        flags = Interpolation.BILINEAR if usual else _ACCURATE
        try:
            pixels = converter.reformat(frame, width, height, layout, interpolation=flags, threads=1).to_ndarray()
        except av.FFmpegError as error:
            if isinstance(error, MemoryError):
                raise
            tags = f"matrix {_ODD_MATRICES.get(frame.colorspace, frame.colorspace)}, transfer curve {self._transfer}"
            raise BadClip(self.path, f"FFmpeg cannot convert its colour tags ({tags}); encode it as BT.709") from error
        if layout == "rgba":
            pixels = colours.on_white(pixels)
            return colours.to_srgb(pixels * np.uint16(257), self._transfer, self._primaries) if is_wide else pixels
        return colours.to_srgb(pixels, self._transfer, self._primaries) if is_wide else pixels

    def _upright(self, pixels: np.ndarray) -> np.ndarray:
        pixels = cv2.transpose(pixels) if self._transposed else pixels  # several times faster than NumPy's copy
        pixels = cv2.flip(pixels, 0) if self._down < 0 else pixels
        return cv2.flip(pixels, 1) if self._across < 0 else pixels

    def _intact(self, frame: av.VideoFrame) -> av.VideoFrame:
        if frame.is_corrupt:
            raise BadClip(self.path, f"the video is damaged at {(frame.pts or 0) * self._tick:.2f} s")
        return frame

    def _from_start(
        self, container: InputContainer, stream: VideoStream, indices: Sequence[int]
    ) -> Iterator[av.VideoFrame]:
        wanted = set(indices)
        for position, frame in zip(range(indices[-1] + 1), _decode(container, stream), strict=False):
            if position in wanted:
                yield self._intact(frame)

    def _by_time(
        self, container: InputContainer, stream: VideoStream, index: PacketIndex, indices: Sequence[int]
    ) -> Iterator[av.VideoFrame]:
        times = index.times[list(indices)].tolist()
        wanted, position = set(times), 0
        # Only H.264 is known to mark exactly the frames that nothing depends on.
        can_skip = stream.codec_context.name == "h264"
        for packet in chain(self._packets_from_keyframe(container, stream, index, times[0]), [None]):
            if can_skip and packet is not None:
                stream.codec_context.skip_frame = "DEFAULT" if packet.pts in wanted else "NONREF"
            for frame in stream.codec_context.decode(packet):
                self._intact(frame)
                if frame.pts == times[position]:
                    yield frame
                    position += 1
                if position == len(times) or (frame.pts or 0) > times[position]:
                    return

    def _packets_from_keyframe(
        self, container: InputContainer, stream: VideoStream, index: PacketIndex, time: int
    ) -> Iterator[av.Packet]:
        key = int(np.searchsorted(index.key_times, time, side="right")) - 1
        # Demuxers seek by showing or by decoding time, and some only roughly: aim earlier until the keyframe turns up.
        aims = [index.key_times[key], index.key_decode_times[max(key - 1, 0)], index.key_decode_times[0]]
        for aim in [None] if key == 0 else aims:
            if aim is not None:
                container.seek(int(aim), stream=stream)
            reached = False
            for packet in packets(container, stream):
                if not reached and packet.is_keyframe and packet.pts is not None:
                    if packet.pts > index.key_times[key]:
                        break
                    reached = packet.pts == index.key_times[key]
                if reached:
                    yield packet
            if reached:
                return


def require_decord() -> None:
    """Stop unless decord is installed. It is not imported: a process that imports decord before MindSpore aborts."""
    if find_spec("decord") is None:
        raise UserError("video_backend is decord, which is not installed.", "Install the `decord` extra, or use av.")


class DecordMovie(Movie):
    """PyAV still vets, counts and measures the file, so both decoders give the same plan."""

    def __init__(self, path: Path, keeps_index: bool = False) -> None:
        require_decord()
        super().__init__(path, keeps_index)

    def frames(self, indices: Sequence[int]) -> Iterator[np.ndarray]:
        if DEINTERLACING in self.corrections:  # decord cannot
            yield from super().frames(indices)
            return
        import decord

        advice = "set video_backend to av"
        if self._transposed or min(self._down, self._across) < 0:
            raise BadClip(self.path, f"decord does not reliably follow its rotation tag; {advice}")
        if self.remarks:
            raise BadClip(self.path, f"decord converts neither transparency nor HDR nor wide colours; {advice}")
        try:
            reader = decord.VideoReader(str(self.path.absolute()), width=self.width, height=self.height, num_threads=2)
            if len(reader) != self.num_frames:
                raise BadClip(self.path, f"decord counts {len(reader)} of its {self.num_frames} frames; {advice}")
            for index in indices:
                yield reader[index].asnumpy()
                report_progress()
        except (decord.DECORDError, RuntimeError) as error:
            raise BadClip(self.path, f"decord cannot read it; {advice}") from error
