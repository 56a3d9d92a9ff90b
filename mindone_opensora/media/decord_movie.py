"""Videos through decord, which is optional."""

from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from mindone_opensora.base.errors import UserError
from mindone_opensora.media.movie import Movie
from mindone_opensora.media.source import DEINTERLACING, BadClip, report_progress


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
