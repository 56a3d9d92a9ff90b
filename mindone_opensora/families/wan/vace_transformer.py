"""VACE: Wan's transformer with a branch that reads a control, and adds hints to some of the main blocks."""

from dataclasses import dataclass
from typing import Any, ClassVar

import mindspore as ms
from mindspore import Tensor, lazy_inline, nn, ops

from mindone_opensora.backend.kernels import Kernels
from mindone_opensora.backend.kernels.handwritten import Backward, Differentiated
from mindone_opensora.families.wan.transformer import Block, WanConfig, WanTransformer
from mindone_opensora.layers.blocks import Tensors
from mindone_opensora.layers.embeddings import PatchProjection
from mindone_opensora.layers.linear import Linear
from mindone_opensora.layers.parameter import ZEROS
from mindone_opensora.parallel.topology import ALONE, Group

_add, _cast = ops.AddN(), ops.Cast()

Streams = tuple[Tensor, Tensor, Tensor]  # the main tokens, the branch's, and the factor on each hint


@dataclass(frozen=True)
class VaceConfig(WanConfig):
    kind: ClassVar[str] = "WanVACETransformer3DModel"

    vace_layers: tuple[int, ...] = (0, 5, 10, 15, 20, 25, 30, 35)  # the main blocks after which a hint is added
    vace_in_channels: int = 96

    def __post_init__(self) -> None:
        super().__post_init__()
        layers = list(self.vace_layers)
        if layers[:1] != [0] or layers != sorted(set(layers)) or layers[-1] >= self.num_layers:
            raise ValueError(f"vace_layers must rise from 0, and stay below {self.num_layers}")
        if self.takes_image:
            raise ValueError("a VACE branch needs a text-to-video model")

    @property
    def depth(self) -> int:
        return self.num_layers + len(self.vace_layers)


def _projection(width: int, kernels: Kernels) -> Linear:
    layer = Linear(width, width, kernels, draw=ZEROS)
    layer.is_sensitive = True  # it reads the stream itself, which no norm has evened out
    return layer


class _Together(Backward):
    def __init__(self) -> None:
        super().__init__()
        self.depend = ops.Depend()

    def construct(self, main: Tensor, branch: Tensor) -> tuple[Tensor, Tensor]:
        return self.depend(main, branch), self.depend(branch, main)


class _Barrier(Differentiated):
    """Neither stream's gradient goes on before the other's is here, or two blocks would be recomputed at once."""

    def __init__(self) -> None:
        super().__init__()
        self.together = _Together()

    def construct(self, main: Tensor, branch: Tensor) -> tuple[Tensor, Tensor]:
        return main, branch

    def bprop(self, main: Tensor, branch: Tensor, out: Tensors, dout: Tensors) -> tuple[Tensor, Tensor]:
        return self.together(dout[0], dout[1])


class BranchBlock(Block):
    """Its projections run outside of it, since a block that gives two tensors is recomputed too early."""

    @lazy_inline(policy="front")
    def __init__(self, config: VaceConfig, kernels: Kernels, group: Group) -> None:
        super().__init__(config, kernels, group)
        self.proj_out = _projection(config.width, kernels)


class VaceTransformer(WanTransformer):
    """Each block of the branch runs just before the main one that gets its hint, so no two hints exist at once."""

    config_class = VaceConfig

    def __init__(self, config: VaceConfig, kernels: Kernels, group: Group = ALONE) -> None:
        super().__init__(config, kernels, group)
        self.control_channels, self.hints = config.vace_in_channels, len(config.vace_layers)
        self.vace_patch_embedding = PatchProjection(self.control_channels, config.width, self.patch, kernels, None)
        branch = [BranchBlock(config, kernels, group) for _ in config.vace_layers]
        branch[0].proj_in = _projection(config.width, kernels)
        self.vace_blocks = nn.CellList(branch)
        # For each unit in turn: whether it is of the branch, its number there, and that of its hint or -1.
        turns = []
        for number in range(config.num_layers):
            hint = config.vace_layers.index(number) if number in config.vace_layers else -1
            turns += [(True, hint, -1)] * (hint >= 0) + [(False, number, hint)]
        self.turns, self.barrier = tuple(turns), _Barrier()

    def units(self) -> list[nn.Cell]:
        return [(self.vace_blocks if in_branch else self.blocks)[number] for in_branch, number, _ in self.turns]

    def construct(  # type: ignore[override]
        self,
        hidden_states: Tensor,
        timestep: Tensor,
        encoder_hidden_states: Tensor,
        control_hidden_states: Tensor,
        control_hidden_states_scale: Tensor | None = None,
    ) -> Tensor:
        """As diffusers, but the control must have the frames and the size of the latents."""
        if control_hidden_states.shape[2:] != hidden_states.shape[2:]:
            raise ValueError("control_hidden_states must have the frames and the size of hidden_states.")
        times = timestep.reshape(-1, 1).astype(ms.float32) + ops.zeros((hidden_states.shape[0], 1), ms.float32)
        scales = control_hidden_states_scale
        scales = ops.ones((self.hints,), ms.float32) if scales is None else scales.astype(ms.float32)
        return self.directed(hidden_states, times, encoder_hidden_states, control_hidden_states, scales)

    def directed(self, latents: Tensor, times: Tensor, text: Tensor, control: Tensor, scales: Tensor) -> Tensor:
        streams, for_blocks, for_head = self.embed_both(latents, times, text, control, scales)
        for place in range(len(self.turns)):
            in_branch, number, _ = self.turns[place]
            block = self.vace_blocks[number] if in_branch else self.blocks[number]
            if place > 1 and (in_branch or self.turns[place - 1][0]):  # before that, the main stream needs no gradient
                streams = self.barrier(streams[0], streams[1]) + (scales,)
            tokens = self.read_by(place, streams)
            change = block(_cast(tokens, self.compute_dtype), *for_blocks)
            streams = self.written_by(place, _add((tokens, change)), streams)
        return self.head(streams[0], for_head)

    def embed_both(
        self, latents: Tensor, times: Tensor, text: Tensor, control: Tensor, scales: Tensor
    ) -> tuple[Streams, Tensors, Any]:
        tokens, for_blocks, for_head = self.embed(latents, times, text, None, None)
        own = self.vace_patch_embedding(self.sequence.split(self.patches(control, self.control_channels)))
        return (
            (tokens, _add((tokens, _cast(self.vace_blocks[0].proj_in(own), ms.float32))), scales),
            for_blocks,
            for_head,
        )

    def read_by(self, place: int, streams: Streams) -> Tensor:
        return streams[1] if self.turns[place][0] else streams[0]

    def written_by(self, place: int, tokens: Tensor, streams: Streams) -> Streams:
        (in_branch, _, hint), (main, branch, scales) = self.turns[place], streams
        if in_branch:
            return main, tokens, scales
        if hint >= 0:
            change = self.vace_blocks[hint].proj_out(_cast(branch, self.compute_dtype))
            tokens = _add((tokens, _cast(change, ms.float32) * scales[hint : hint + 1]))
        return tokens, branch, scales
