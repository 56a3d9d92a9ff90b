"""The config of CogVideoX's transformer, and the position tables that follow from it."""

import dataclasses
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from mindone_opensora.backend.graph import Batch, Field
from mindone_opensora.base.errors import UserError
from mindone_opensora.families.cogvideox.positions import Grid, additive_table, rotary_table


@dataclass(frozen=True)
class CogVideoXConfig:
    """Diffusers' fields and defaults, which are the 2b model. Sample sizes count latent pixels and video frames."""

    kind: ClassVar[str] = "CogVideoXTransformer3DModel"

    num_attention_heads: int = 30
    attention_head_dim: int = 64
    num_layers: int = 30
    in_channels: int = 16
    out_channels: int = 16
    time_embed_dim: int = 512
    ofs_embed_dim: int | None = None
    text_embed_dim: int = 4096
    max_text_seq_length: int = 226
    patch_size: int = 2
    patch_size_t: int | None = None
    patch_bias: bool = True
    sample_frames: int = 49
    sample_height: int = 60
    sample_width: int = 90
    temporal_compression_ratio: int = 4
    spatial_interpolation_scale: float = 1.875
    temporal_interpolation_scale: float = 1.0
    use_rotary_positional_embeddings: bool = False
    use_learned_positional_embeddings: bool = False
    norm_eps: float = 1e-5
    # No released model varies these. They are fields so that a config that does is refused.
    activation_fn: Literal["gelu-approximate"] = "gelu-approximate"
    timestep_activation_fn: Literal["silu"] = "silu"
    attention_bias: Literal[True] = True
    norm_elementwise_affine: Literal[True] = True
    flip_sin_to_cos: Literal[True] = True
    freq_shift: Literal[0] = 0

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            if type(value) in (int, float) and name != "freq_shift" and not value > 0:
                raise ValueError(f"{name} {value} must be above 0")
        rotary = self.use_rotary_positional_embeddings
        if (self.attention_head_dim if rotary else self.width) % 16:
            name = "attention_head_dim" if rotary else "num_attention_heads x attention_head_dim"
            raise ValueError(f"{name} must be a multiple of 16, to be shared among time, rows and columns")
        if self.in_channels not in (self.out_channels, 2 * self.out_channels):
            raise ValueError(f"in_channels must be {self.out_channels}, or twice that for image to video")
        if self.ofs_embed_dim not in (None, self.time_embed_dim):
            raise ValueError(f"ofs_embed_dim must be unset or equal time_embed_dim {self.time_embed_dim}")
        if self.use_learned_positional_embeddings and not rotary:
            raise ValueError("use_learned_positional_embeddings needs use_rotary_positional_embeddings")
        if self.patch_size_t and (self.use_learned_positional_embeddings or not rotary):
            raise ValueError("patch_size_t needs rotary positions and no learned ones")

    @property
    def width(self) -> int:
        return self.num_attention_heads * self.attention_head_dim

    @property
    def caption_channels(self) -> int:
        return self.text_embed_dim

    @property
    def model_max_length(self) -> int:
        return self.max_text_seq_length

    @property
    def latent_channels(self) -> int:
        return self.out_channels

    @property
    def patch_frames(self) -> int:
        return self.patch_size_t or 1

    @property
    def takes_image(self) -> bool:
        return self.in_channels > self.out_channels

    @property
    def sample_grid(self) -> Grid:
        frames = (self.sample_frames - 1) // self.temporal_compression_ratio + 1
        return self.grid(frames, self.sample_height, self.sample_width)

    def grid(self, frames: int, height: int, width: int) -> Grid:
        """Count the tokens along each axis of latents of this size."""
        return -(-frames // self.patch_frames), height // self.patch_size, width // self.patch_size

    def additive_table(self, grid: Grid) -> np.ndarray:
        return additive_table(grid, self.width, self.temporal_interpolation_scale, self.spatial_interpolation_scale)

    def table_fields(self, frames: int) -> tuple[Field, ...]:
        """Return the tables that the network takes for this many latent frames.

        As upstream, a model with a stored table gets a computed one in its place at any length but its own.
        """
        rotary = self.use_rotary_positional_embeddings
        other_length = (frames - 1) * self.temporal_compression_ratio + 1 != self.sample_frames
        additive = other_length if self.use_learned_positional_embeddings else not rotary
        fields = [Field("rotation", "float32", (2, "S", self.attention_head_dim))] if rotary else []
        if additive:
            fields.append(Field("positions", "float32", ("S", self.width)))
        return tuple(fields)

    def tables(self, frames: int, height: int, width: int, sampling: bool = False) -> Batch:
        """Return the values of `table_fields` for latents of this size.

        Upstream's 1.0 sampler fits the rotary grid into the configured one, and its trainer does not. `sampling`
        chooses the former; the two agree at the configured size.
        """
        self._check_size(height, width, sampling)
        grid, names = self.grid(frames, height, width), [field.name for field in self.table_fields(frames)]
        tables = {}
        if "rotation" in names:
            fit_into = self.sample_grid[1:] if sampling and not self.patch_size_t else None
            tables["rotation"] = rotary_table(grid, self.attention_head_dim, fit_into)
        if "positions" in names:
            tables["positions"] = self.additive_table(grid)
        return tables

    def _check_size(self, height: int, width: int, sampling: bool) -> None:
        asked, own = f"Latents of {height}x{width}", f"{self.sample_height}x{self.sample_width}"
        if height % self.patch_size or width % self.patch_size:
            raise UserError(f"{asked} cannot be cut into patches.", f"Use multiples of patch_size {self.patch_size}.")
        if self.use_learned_positional_embeddings and (height, width) != (self.sample_height, self.sample_width):
            raise UserError(f"{asked} do not fit this model's learned positions.", f"It takes latents of {own} only.")
        if sampling and self.patch_size_t and (height > self.sample_height or width > self.sample_width):
            raise UserError(
                f"{asked} exceed this model's largest, {own}.",
                "Ask for a smaller video, or raise sample_height and sample_width in the transformer's config.json.",
            )
