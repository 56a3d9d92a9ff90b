"""What a diffusion family supplies. Training, sampling and planning know no more of it than this."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import ClassVar, NamedTuple, Protocol

import numpy as np
from mindspore import Tensor, nn

from mindone_opensora.backend.graph import Batch, Field
from mindone_opensora.backend.kernels import Bounds
from mindone_opensora.base.errors import UserError
from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.config.diffusion import LoraConfig
from mindone_opensora.config.encoders import DecoderConfig, TextConfig
from mindone_opensora.config.sampling import VideoConfig
from mindone_opensora.data.windows import Shape
from mindone_opensora.diffusion.process import Process
from mindone_opensora.modeling.autoencoder import Autoencoder
from mindone_opensora.modeling.encoders import TextEncoder
from mindone_opensora.modeling.loading import Architecture
from mindone_opensora.weights.formats import Fields

NoiseSource = Callable[..., np.random.Generator]  # of one video; each position has a stream of its own
Noise = Callable[..., np.ndarray]  # a batch of latents, drawn from its videos' sources at a position
Predict = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]  # of latents, times [B] and noisy frames [B, T]


class DenoiserArchitecture(Architecture, Protocol):
    """Its Cell takes `(architecture, kernels, sequence group)`, and lists its blocks in `units()`."""

    @property
    def latent_channels(self) -> int: ...

    @property
    def caption_channels(self) -> int: ...

    @property
    def model_max_length(self) -> int: ...


class Loss(nn.Cell):
    """`construct` gives the loss, and a vector whose first entries are logged under the names in `details`."""

    details: tuple[str, ...] = ()

    def __init__(self, denoiser: nn.Cell, inputs: Sequence[Field]) -> None:
        super().__init__(auto_prefix=False)
        self.denoiser, self.inputs = denoiser, tuple(inputs)


class Stages(nn.Cell):
    """A denoiser in three parts, so that step reuse can leave out the blocks. A subclass adds these methods:

    - `embed(latents, timestep, conditions)` gives this rank's tokens, and a tuple of what the other parts need;
    - `blocks(tokens, context)` gives tokens of the same shape;
    - `head(tokens, context)` gives the whole prediction, in fp32.

    `conditions` holds a tensor for each of `inputs`. Those whose first axis is "B" have a row for each sample.
    The sampler itself supplies the input `x_mask`, which marks the noisy frames.
    """

    text_inputs: tuple[Field, ...] = ()  # if any, `project_text(*these)` runs once for a batch, and gives `text`
    probe_inputs: tuple[Field, ...] = ()

    def __init__(self, denoiser: nn.Cell, inputs: Sequence[Field], tokens: Field) -> None:
        super().__init__(auto_prefix=False)
        self.denoiser, self.inputs, self.tokens = denoiser, tuple(inputs), tokens

    def construct(self, latents: Tensor, timestep: Tensor, *conditions: Tensor) -> Tensor:
        tokens, context = self.embed(latents, timestep, conditions)
        return self.head(self.blocks(tokens, context), context)

    def probe(self, latents: Tensor, timestep: Tensor, conditions: tuple[Tensor, ...]) -> Tensor:
        """Return something cheap whose change foretells the blocks' change. `conditions` are `probe_inputs`."""
        return latents


class Encoders(NamedTuple):
    """What the options of `sample` say about the encoders."""

    text: TextConfig
    vae: DecoderConfig
    fused_attention: bool | None
    pipeline: str | None
    image_encoder: str | None = None


class Clips(NamedTuple):
    """A training batch after the encoders."""

    latents: np.ndarray  # [B, C, T, h, w], normalised
    texts: Sequence[np.ndarray]
    text_length: int | None  # to pad them to; None if shapes may vary
    shape: Shape  # in pixels
    fps: np.ndarray
    start_images: np.ndarray | None  # uint8 [B, 1, H, W, 3], if the model encodes them
    conditions: Batch  # from `Autoencoder.conditions`


class Prompts(NamedTuple):
    """A sampling batch after the text encoder."""

    texts: Sequence[np.ndarray]
    sources: Sequence[NoiseSource]
    negative: np.ndarray | None = None  # None for the model's null caption
    start_images: np.ndarray | None = None
    text_length: int | None = None
    start_files: Sequence[Path] = ()  # of those images, for a model that fits them to the size in its own way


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
    stretches_images: bool = False  # as diffusers does, if the user has named the size; otherwise they are cropped

    @property
    def steps_taken(self) -> int:
        return self.fast_steps or self.steps

    @property
    def is_guided(self) -> bool:
        return self.guidance != 1 or self.guidance_2 not in (None, 1)

    def expert_at(self, time: float) -> int:
        return int(self.boundary is not None and time < self.boundary)


class Step(NamedTuple):
    model_input: np.ndarray
    active: np.ndarray  # [B, T]: the frames that were denoised
    latents: np.ndarray


class Work(NamedTuple):
    """What an average block does for each token, for the estimate of time and the choice of what to recompute."""

    head_size: int = 64
    keys: float = 0  # that the token attends to, in all attention
    long_keys: float = 0  # those in attention whose output is worth keeping
    long_attentions: float = 0
    keeps_attention: bool = False  # whether use_recompute True does so
    gated_hidden: float = 0  # the feed-forward's hidden width, if a learning gate needs its output in the backward pass
    # The activations that kernels other than products and attention move with static shapes, as in the dry run:
    traffic: tuple[float, float] = (25, 70)  # forward and backward


class Activations(NamedTuple):
    """What one rank holds of a batch. The two shares are fitted to the dry run."""

    tokens: int
    width: int
    blocks: int
    # In units of one half-precision activation, tokens x width:
    working_set: float  # the backward pass of one block
    kept_by_a_block: float  # without recomputation; with it, only the block's input
    # In bytes:
    text: float = 0
    kept_text: float = 0  # without recomputation
    sampling_set: float = 0  # in activations again: a step of sampling, with both halves of guidance; 0 if unknown
    work: Work = Work()


class DiffusionModel(ABC):
    """A denoiser's architecture and encoders, and the facts of its process. It holds no denoiser, and runs no loop."""

    name: ClassVar[str]
    architecture_class: ClassVar[type[DenoiserArchitecture]]
    vae_class: ClassVar[type[Autoencoder]]
    lora_targets: ClassVar[tuple[str, ...]]
    samplers: ClassVar[tuple[str, ...]]
    # Those of `sampling.settings.MODEL_OPTIONS` that it takes:
    sampling_options: ClassVar[tuple[str, ...]] = (
        *("clean_captions", "keep_words"),
        *("vae_tile_size", "vae_micro_batch_size"),
    )
    recorded_facts: ClassVar[tuple[str, ...]] = ()  # the keys of `record` that are no options
    has_null_caption: ClassVar[bool] = False  # which then stands in for an empty negative prompt
    follows_its_image: ClassVar[bool] = False  # whether a video's default size has the first frame's proportions
    # Upstream's habits, which a seed's video depends on:
    start_noise: ClassVar[tuple[int, ...]] = ()  # the position of the first latents in a noise source
    least_guidance: ClassVar[float] = 0.0
    lenient_json: ClassVar[bool] = False  # whether a prompt's trailing JSON may have unknown keys
    repeats_one_frame: ClassVar[bool] = False  # whether a one-frame reference fills its whole place

    takes_image = False  # whether every video starts from an image
    may_take_image = False  # whether one may, through `first_latents`
    encodes_start_images = False  # whether every training step runs the VAE on those images

    def __init__(self, architecture: DenoiserArchitecture, text: TextEncoder, vae: Autoencoder) -> None:
        self.architecture, self.text, self.vae = architecture, text, vae

    @classmethod
    def for_sampling(cls, architecture: DenoiserArchitecture, encoders: Encoders, facts: Fields) -> "DiffusionModel":
        text = TextEncoder(encoders.text, architecture.model_max_length)
        return cls(architecture, text, cls.vae_class(encoders.vae, encoders.fused_attention))

    @classmethod
    def sampling_defaults(cls, architecture: DenoiserArchitecture, video: VideoConfig, is_run: bool) -> Fields:
        """Return the options of `sample` whose defaults differ from the schema's."""
        return {}

    @classmethod
    def pipeline_defaults(cls, architecture: DenoiserArchitecture, record: Fields, experts: int) -> Fields:
        """Return those that depend on the pipeline that `record` names, or on the number of experts."""
        return {}

    def record(self) -> Fields:
        """Return what a checkpoint must remember for `sample`, under the names of its options."""
        sources = {"vae_checkpoint": self.vae.source, "t5_model_name_or_path": self.text.source}
        return sources | {"clean_captions": self.text.cleans, "keep_words": self.text.keeps_words}

    def fit_to_encoders(self) -> None:  # noqa: B027
        """Called before training, for a family whose new networks take their input widths from the encoders."""

    def check_shapes(self, shapes: Sequence[BatchShape]) -> None:  # noqa: B027
        """Refuse shapes that cannot share a run. They include those of clips that keep their own size or length."""

    def check_embedding(self, rows: np.ndarray, name: str) -> None:
        most, width = self.architecture.model_max_length, self.architecture.caption_channels
        if rows.shape[1] != width or len(rows) > most:
            raise UserError(
                f"{name} is {len(rows)} tokens of width {rows.shape[1]}; "
                f"the model takes at most {most} of width {width}.",
                "Embed the texts again, with the model's T5 and model_max_length.",
            )

    def bounds(self, shapes: Sequence[BatchShape], shards: int) -> Bounds:
        """Return the most that one rank of a sequence group sees of any of these batches, if kernels must know."""
        return Bounds()

    @abstractmethod
    def activations(self, shape: BatchShape, shards: int, lora: LoraConfig) -> Activations: ...

    @abstractmethod
    def flops(self, shape: BatchShape, text_tokens: int) -> float:
        """Count the blocks' matrix products, forward and backward, without recomputation."""

    def is_frozen(self, parameter: str) -> bool:
        return False

    @abstractmethod
    def loss(self, denoiser: nn.Cell, shapes: Sequence[BatchShape]) -> Loss: ...

    @abstractmethod
    def training_inputs(self, clips: Clips, rng: np.random.Generator) -> Batch:
        """Make every random draw for the loss. Their order is part of exact resume."""

    @abstractmethod
    def validation_inputs(self, inputs: Batch, share: float, shape: Shape) -> Batch:
        """Set the training inputs to the time that lies this share of the way from data to noise."""

    def check_settings(self, settings: SampleSettings) -> None:
        self.vae.check_size(settings.height, settings.width)

    def latent_shape(self, settings: SampleSettings) -> tuple[int, ...]:
        """Return [C, T, h, w] as the denoiser sees it. Frames beyond the VAE's come first, and are dropped."""
        return self.architecture.latent_channels, *self.vae.space.latent_size(*settings[:3])

    def first_latents(self, settings: SampleSettings, noise: np.ndarray, image: Path) -> tuple[np.ndarray, np.ndarray]:
        """Put an image into one video's noise [C, T, h, w]. Return the result, and each frame's edit ratio."""
        return noise, np.ones(noise.shape[1])

    @abstractmethod
    def stages(self, denoiser: nn.Cell, settings: SampleSettings) -> Stages: ...

    @abstractmethod
    def conditions(self, settings: SampleSettings, prompts: Prompts) -> tuple[Batch, Batch]:
        """Return the inputs of the stages, and those of them that differ in the half that guidance steers away from."""

    def teacache_polynomial(self) -> Sequence[float]:
        """Return a published fit to the released weights, if there is one for this architecture."""
        return ()

    def guidance_weight(self, settings: SampleSettings, time: float) -> float:
        if settings.expert_at(time) and settings.guidance_2 is not None:
            return settings.guidance_2
        return settings.guidance

    @abstractmethod
    def steps(
        self, settings: SampleSettings, predict: Predict, latents: np.ndarray, edit_ratios: np.ndarray, noise: Noise
    ) -> Iterator[Step]:
        """Start the solver that `settings` name. A frame whose edit ratio [B, T] is below 1 holds a reference."""

    def process(self, settings: SampleSettings) -> Process:
        """Describe the noising, for `fast`."""
        raise UserError(f"{self.name} has no fast sampling.", "Leave fast unset.")

    @abstractmethod
    def step_weights(self, settings: SampleSettings) -> np.ndarray:
        """Return how far an error in each step's prediction moves the result."""


def where_frames(chosen: np.ndarray, these: np.ndarray, others: np.ndarray) -> np.ndarray:
    return np.where(chosen[:, None, :, None, None], these, others)


def latent_field(name: str, architecture: DenoiserArchitecture) -> Field:
    return Field(name, "float32", ("B", architecture.latent_channels, "T", "H", "W"))


def sample_fields(*names: str) -> tuple[Field, ...]:
    return tuple(Field(name, "float32", ("B",)) for name in names)
