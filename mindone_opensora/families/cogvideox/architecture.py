"""The config of CogVideoX's transformer, and the position tables that follow from it."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from mindone_opensora.backend.graph import Batch, Field
from mindone_opensora.base.errors import UserError
from mindone_opensora.layers.embeddings import frequencies

Grid = tuple[int, int, int]


def _by_token(time: np.ndarray, row: np.ndarray, column: np.ndarray) -> list[np.ndarray]:
    """Each axis's [positions, channels], repeated along the other two axes."""
    grid = (len(time), len(row), len(column))
    parts = (time[:, None, None], row[None, :, None], column[None, None])
    return [np.broadcast_to(part.astype(np.float32), (*grid, part.shape[-1])) for part in parts]


def _angles(positions: Sequence[np.ndarray], width: int) -> list[np.ndarray]:
    """Time has a quarter of the channels, and rows and columns share the rest."""
    widths = (width // 4, 3 * width // 8, 3 * width // 8)
    return [np.outer(along, frequencies(channels)) for along, channels in zip(positions, widths, strict=True)]


def additive_table(grid: Grid, width: int, time_scale: float, space_scale: float) -> np.ndarray:
    """[tokens, width]. Unlike in the rotary table, the column's channels come before the row's."""
    positions = [
        np.arange(size) / scale for size, scale in zip(grid, (time_scale, space_scale, space_scale), strict=True)
    ]
    time, row, column = _by_token(*(np.hstack((np.sin(part), np.cos(part))) for part in _angles(positions, width)))
    return np.concatenate((time, column, row), -1).reshape(-1, width)


def _fitted(rows: int, columns: int, base: tuple[int, int]) -> list[np.ndarray]:
    """Positions in the largest centred part of `base` that has the grid's aspect ratio, as upstream spaces them."""
    if rows / columns > base[0] / base[1]:
        extents = (base[0], round(base[0] / rows * columns))
    else:
        extents = (round(base[1] / columns * rows), base[1])
    positions = []
    for count, extent, whole in zip((rows, columns), extents, base, strict=True):
        start = round((whole - extent) / 2)
        positions.append(np.linspace(start, (start + extent) * (count - 1) / count, count))
    return positions


def rotary_table(grid: Grid, head_size: int, fit_into: tuple[int, int] | None = None) -> np.ndarray:
    """[cosines and sines, tokens, head_size]. Both channels of a pair have the same angle."""
    time, *space = (np.arange(size) for size in grid)
    angles = _angles([time, *(_fitted(grid[1], grid[2], fit_into) if fit_into else space)], head_size)
    halves = [np.concatenate(_by_token(*map(wave, angles)), -1) for wave in (np.cos, np.sin)]
    return np.stack(halves).repeat(2, -1).reshape(2, -1, head_size)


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
