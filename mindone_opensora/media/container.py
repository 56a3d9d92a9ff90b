"""Opens a local video file in FFmpeg and lists its frames from its packets."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from av.container import InputContainer
from av.video.stream import VideoStream
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from mindone_opensora.base.files import atomic_path, stamp, user_cache_folder, value_digest
from mindone_opensora.media.source import MAX_PIXELS, BadClip, check_limits, report_progress

# Playlists and scripts (hls, dash, concat, sdp) would make FFmpeg open other files and addresses.
_DEMUXERS = "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,mxf,nut,rm,dv,ivf,obu,h264,hevc,m4v,mpegvideo,yuv4mpegpipe"
_OPTIONS = {"protocol_whitelist": "file", "format_whitelist": _DEMUXERS}
# These store when each frame is shown. For the others FFmpeg guesses, and guesses differently after a seek.
_TIMED_DEMUXERS = {"mov", "matroska", "mpegts", "flv", "nut", "ivf"}
# These have one packet for each frame. MPEG-4 part 2, for one, may pack two into one or leave one empty.
_FRAMED_CODECS = {"h264", "hevc", "vp8", "vp9", "av1", "mpeg2video", "prores", "dnxhd", "mjpeg", "ffv1", "rawvideo"}
_DECODER_THREADS = 2
_INDEX_VERSION = 1

Arrays = dict[str, np.ndarray]


class PacketIndex(NamedTuple):
    times: np.ndarray  # of the frames shown, rising, in the stream's time base
    key_times: np.ndarray  # when each keyframe is shown
    key_decode_times: np.ndarray


@contextmanager
def open_video(path: Path) -> Iterator[tuple[InputContainer, VideoStream]]:
    """Open a file and its first video stream. Any FFmpeg error inside the block becomes a `BadClip`."""
    problem = "it is not a video or an image, or it is incomplete"
    try:
        with av.open(
            f"file:{path.absolute()}", "r", container_options=_OPTIONS, metadata_errors="replace"
        ) as container:
            problem = "the video is damaged"
            streams = [s for s in container.streams.video if not s.disposition & av.stream.Disposition.attached_pic]
            if not streams:
                raise BadClip(path, "it has no video stream")
            stream = streams[0]
            if stream.codec_context is None:
                raise BadClip(path, "FFmpeg has no decoder for its codec")
            check_limits(path, stream.codec_context.height, stream.codec_context.width)
            stream.codec_context.options = {"max_pixels": str(MAX_PIXELS)}
            stream.codec_context.thread_type = "AUTO"
            stream.codec_context.thread_count = _DECODER_THREADS
            yield container, stream
    except av.FFmpegError as error:
        if isinstance(error, OSError | MemoryError):
            raise BadClip(path, f"it cannot be read ({error.strerror})", lasting=False) from error
        raise BadClip(path, f"{problem} ({error.strerror})") from error


def packets(container: InputContainer, stream: VideoStream) -> Iterator[av.Packet]:
    """The stream's packets without the empty ones, which a decoder would take for the end of the stream."""
    for packet in container.demux(stream):
        report_progress()
        if packet.size:
            yield packet


def index_packets(path: Path, container: InputContainer, stream: VideoStream) -> PacketIndex | None:
    """Read the file without decoding it. None if its packets are not known to be one frame each, with its time."""
    codec = stream.codec_context
    if container.format.name.split(",")[0] not in _TIMED_DEMUXERS or codec.codec.canonical_name not in _FRAMED_CODECS:
        return None
    times: list[int] = []
    keys: list[tuple[int, int]] = []
    for count, packet in enumerate(packets(container, stream)):
        check_limits(path, frames=count + 1)
        if packet.pts is None or packet.is_corrupt or not (keys or packet.is_keyframe):
            return None
        if packet.is_keyframe:
            keys.append((packet.pts, packet.pts if packet.dts is None else packet.dts))
        # VP8 hides a frame by clearing the show_frame bit of RFC 6386.
        is_hidden = codec.codec.canonical_name == "vp8" and not memoryview(packet)[0] & 0x10
        if not (packet.is_discard or is_hidden):  # an edit list marks what it cuts as discarded
            times.append(packet.pts)
    shown = np.unique(times)
    clock_restarts = any(later <= earlier for earlier, later in pairwise(keys))
    # A bare stream that was copied into a container has its times in decoding order.
    order_is_lost = codec.has_b_frames and np.array_equal(shown, times)
    if not times or len(shown) < len(times) or shown[0] < keys[0][0] or clock_restarts or order_is_lost:
        return None
    return PacketIndex(shown, *np.array(keys).T)


def kept(path: Path, kind: str, find: Callable[[], Arrays | None]) -> Arrays | None:
    """Keep on the disk what `find` learns of a file: a long one with many rows would else be read whole for each."""
    stored = user_cache_folder() / kind / f"{value_digest(str(path.absolute()))[:32]}.safetensors"
    when = {"stamp": str(stamp(path))}
    with suppress(OSError, SafetensorError), safe_open(stored, "numpy") as file:
        if file.metadata() == when:
            return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    if found := find():
        with suppress(OSError), atomic_path(stored, durable=False) as temporary:  # it only saves time
            temporary.write_bytes(save({name: np.ascontiguousarray(values) for name, values in found.items()}, when))
    return found


def kept_index(path: Path, container: InputContainer, stream: VideoStream) -> PacketIndex | None:
    def find() -> Arrays | None:
        index = index_packets(path, container, stream)
        return index._asdict() if index else None

    found = kept(path, f"packets-v{_INDEX_VERSION}", find)
    return PacketIndex(**found) if found else None
