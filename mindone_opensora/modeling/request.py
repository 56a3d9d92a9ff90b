"""What is asked of a generator. `sample`, `Pipeline`, previews and `evaluate` all ask in this form."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mindone_opensora.config.sampling import ConditioningConfig
from mindone_opensora.data.windows import Shape
from mindone_opensora.parallel.exchange import ONE_RANK, Exchange

# The keys of the files that the options of these names give.
REFERENCES, LAST_IMAGE, VIDEO, MASK = "reference_path", "last_image", "video", "mask"
REFERENCE_IMAGES = "reference_images"

Files = Mapping[str, tuple[Path, ...]]  # for the conditions, under the keys that they accept
NoiseSource = Callable[..., np.random.Generator]  # of one video; each position has a stream of its own


class SampleSettings(NamedTuple):
    frames: int
    height: int
    width: int
    fps: float = 24
    steps: int = 30
    guidance: float = 7.0
    shift_times: bool = True
    sampler: str = "rflow"
    guided_channels: int | None = None
    dynamic_guidance: bool = False
    flow_shift: float | None = None
    boundary: float | None = None  # the time below which a second expert takes over
    guidance_2: float | None = None  # from then on
    fast_steps: int | None = None  # of the shared multistep solver, in place of `steps` of `sampler`
    sigmas: tuple[float, ...] | None = None  # a flow's noise levels, in place of the model's own spacing
    sparsity: float = 0.0  # of attention, after the first `dense_share` of the steps
    dense_share: float = 0.3
    stretches_images: bool = False  # as diffusers does, if the user has named the size; otherwise they are cropped
    strength: float | None = None  # with a video to start from: the share of the steps that are taken

    @property
    def shape(self) -> Shape:
        return self.frames, self.height, self.width

    @property
    def size(self) -> tuple[int, int]:
        return self.height, self.width

    @property
    def steps_left(self) -> int:
        """The last of `steps`, rounded down as in diffusers."""
        return int(self.steps * (self.strength or 1))

    @property
    def steps_taken(self) -> int:
        return self.fast_steps or self.steps_left

    @property
    def dense_steps(self) -> int:
        """Unless the share is 0, the first step is among them."""
        return max(round(self.dense_share * self.steps_taken), self.dense_share > 0)

    @property
    def is_guided(self) -> bool:
        return self.guidance != 1 or self.guidance_2 not in (None, 1)

    def expert_at(self, time: float) -> int:
        return int(self.boundary is not None and time < self.boundary)


class SampleRequest(NamedTuple):
    """One video."""

    prompt: str  # without its trailing JSON
    texts: tuple[str | Path, ...]  # for each loop; a path is a stored embedding
    files: Files
    strategy: str = ""
    number: int = 0
    repeat: int = 0  # how many before it ask for the same; it chooses the noise

    @property
    def references(self) -> tuple[Path, ...]:
        return self.files.get(REFERENCES, ())


class SampleBatch(NamedTuple):
    """One loop of the videos that are denoised together."""

    settings: SampleSettings
    requests: Sequence[SampleRequest]
    sources: Sequence[NoiseSource]
    options: ConditioningConfig = ConditioningConfig()
    earlier: Sequence[Sequence[np.ndarray]] = ()  # for each loop before this one, each video's uint8 [T, H, W, 3]
    exchange: Exchange = ONE_RANK  # the ranks that may share the VAE's work
