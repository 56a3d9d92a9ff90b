"""The denoiser's graphs for sampling, and classifier-free guidance."""

from functools import cached_property

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from mindone_opensora.backend.graph import Batch, Field, Graph, dtype_name, to_array
from mindone_opensora.families.opensora.loss import FRAME_MASK, TEXT_MASK, caption_field, latent_field, sample_fields


class _Part(nn.Cell):
    def __init__(self, denoiser: nn.Cell) -> None:
        super().__init__(auto_prefix=False)
        self.denoiser = denoiser


class _Text(_Part):
    def construct(self, y: Tensor, dropped: Tensor) -> Tensor:
        text = self.denoiser.embed_text(self.denoiser.y_embedder.blank(y, dropped))
        return ops.cat(self.denoiser.project_text(text), 2)


class _AllBlocks(_Part):
    def __init__(self, denoiser: nn.Cell, keeps_residual: bool) -> None:
        super().__init__(denoiser)
        self.keeps_residual = keeps_residual
        self.by_block = ops.Split(2, denoiser.block_count)

    def construct(
        self, latents: Tensor, timestep: Tensor, x_mask: Tensor, text: Tensor, mask: Tensor, *sizes: Tensor
    ) -> tuple[Tensor, ...]:
        tokens, positions = self.denoiser.embed(latents, sizes)
        conditions = self.denoiser.conditions(timestep, sizes)
        noisy = self.denoiser.noisy_frames(self.denoiser.token_frames(x_mask))
        tokens = self.denoiser.sequence.split(tokens)
        result = self.denoiser.transform(tokens, positions, conditions, self.by_block(text), mask, noisy)
        prediction = self.denoiser.finish(result, positions, conditions, noisy, latents)
        return (prediction, result - tokens) if self.keeps_residual else (prediction,)


class _NoBlocks(_Part):
    def construct(self, latents: Tensor, timestep: Tensor, x_mask: Tensor, residual: Tensor, *sizes: Tensor) -> Tensor:
        tokens, positions = self.denoiser.embed(latents, sizes)
        noisy = self.denoiser.noisy_frames(self.denoiser.token_frames(x_mask))
        result = self.denoiser.sequence.split(tokens) + residual
        return self.denoiser.finish(result, positions, self.denoiser.conditions(timestep, sizes), noisy, latents)


class _Change(_Part):
    """For each sample, by what share the first attention's input differs from the step before."""

    def probe(self, latents: Tensor, timestep: Tensor, sizes: tuple[Tensor, ...]) -> Tensor:
        tokens, block = self.denoiser.embed(latents, sizes)[0], self.denoiser.first_block()
        rows = self.denoiser.conditions(timestep, sizes)[0][:, :, :2] + block.scale_shift_table[:2]
        rows = ops.tile(rows, (1, tokens.shape[1], 1, 1))
        return block.modulate(tokens, rows[:, :, :1], rows[:, :, 1:]).astype(ms.float32)

    def construct(self, latents: Tensor, timestep: Tensor, earlier: Tensor, then: Tensor, *sizes: Tensor) -> Tensor:
        before = self.probe(earlier, then, sizes)
        return ops.abs(self.probe(latents, timestep, sizes) - before).mean((1, 2, 3)) / ops.abs(before).mean((1, 2, 3))


class _Choose(nn.Cell):
    def construct(self, residual: Tensor, older: Tensor, chosen: Tensor) -> Tensor:
        chosen = chosen.astype(residual.dtype).reshape(-1, 1, 1, 1)
        return residual * chosen + older * (1 - chosen)


class SamplingGraphs:
    """Each is compiled when it is first needed. They hold no state of a video."""

    def __init__(self, denoiser: nn.Cell, dynamic: bool) -> None:
        self.denoiser, self.dynamic = denoiser, dynamic
        config, self._dtype = denoiser.config, dtype_name(denoiser.compute_dtype)
        self._step = (latent_field("latents", config), *sample_fields("timestep"))
        self._sizes = sample_fields(*config.size_names)
        self._all_blocks: dict[bool, Graph] = {}
        self.text = Graph(_Text(denoiser), (caption_field(config), *sample_fields("dropped")), dynamic)

    def _tokens(self, name: str) -> Field:
        return Field(name, self._dtype, ("B", "F", "S", self.denoiser.width))

    def all_blocks(self, keeps_residual: bool) -> Graph:
        if keeps_residual not in self._all_blocks:
            heads = self.denoiser.config.num_heads
            shape = ("B", "L", self.denoiser.block_count * 2 * heads, self.denoiser.width // heads)
            fields = (*self._step, FRAME_MASK, Field("text", self._dtype, shape), TEXT_MASK, *self._sizes)
            self._all_blocks[keeps_residual] = Graph(_AllBlocks(self.denoiser, keeps_residual), fields, self.dynamic)
        return self._all_blocks[keeps_residual]

    @cached_property
    def no_blocks(self) -> Graph:
        fields = (*self._step, FRAME_MASK, self._tokens("residual"), *self._sizes)
        return Graph(_NoBlocks(self.denoiser), fields, self.dynamic)

    @cached_property
    def change(self) -> Graph:
        earlier = (latent_field("earlier", self.denoiser.config), *sample_fields("then"))
        return Graph(_Change(self.denoiser), (*self._step, *earlier, *self._sizes), self.dynamic)

    @cached_property
    def choose(self) -> Graph:
        fields = (self._tokens("residual"), self._tokens("older"), *sample_fields("chosen"))
        return Graph(_Choose(), fields, self.dynamic)


class Guided:
    """The denoiser, bound to the captions and sizes of one batch. The text's keys and values are projected once.

    The null caption keeps its prompt's mask, as in training. At a scale of 1 it has no weight, and is not computed.
    Only the first `channels` are guided; the others come from the prompt's half.
    """

    def __init__(self, graphs: SamplingGraphs, conditions: Batch, scale: float, channels: int | None = None) -> None:
        self.graphs, self.scale, self.channels = graphs, np.float32(scale), channels or graphs.denoiser.in_channels
        self.conditions, self.halves = conditions, 1 if scale == 1 else 2
        doubled = self._doubled(**conditions)
        dropped = np.repeat(np.arange(self.halves), len(conditions["y"]))
        self._fixed = {**doubled, "text": graphs.text({"y": doubled.pop("y"), "dropped": dropped})}

    def _doubled(self, **arrays: np.ndarray) -> Batch:
        return {name: np.concatenate([values] * self.halves) for name, values in arrays.items()}

    def _inputs(self, latents: np.ndarray, timestep: np.ndarray, x_mask: np.ndarray) -> Batch:
        return self._fixed | self._doubled(latents=latents, timestep=timestep, x_mask=x_mask)

    def _guide(self, both: Tensor) -> np.ndarray:
        prompted, *blank = np.split(to_array(both), self.halves)
        for null in blank:
            guided = slice(None), slice(self.channels)
            prompted[guided] = null[guided] + self.scale * (prompted[guided] - null[guided])
        return prompted

    def __call__(self, *state: np.ndarray) -> np.ndarray:
        return self._guide(self.graphs.all_blocks(False)(self._inputs(*state))[0])

    def with_residual(self, *state: np.ndarray) -> tuple[np.ndarray, Tensor]:
        """Also gives what the blocks added to the tokens."""
        both, residual = self.graphs.all_blocks(True)(self._inputs(*state))
        return self._guide(both), residual

    def from_residual(self, residual: Tensor, *state: np.ndarray) -> np.ndarray:
        return self._guide(self.graphs.no_blocks({**self._inputs(*state), "residual": residual}))

    def change(self, latents: np.ndarray, timestep: np.ndarray, earlier: np.ndarray, then: np.ndarray) -> np.ndarray:
        state = {"latents": latents, "timestep": timestep, "earlier": earlier, "then": then}
        return to_array(self.graphs.change(self.conditions | state))

    def choose(self, chosen: np.ndarray, residual: Tensor, older: Tensor) -> Tensor:
        return self.graphs.choose({"residual": residual, "older": older, **self._doubled(chosen=chosen)})
