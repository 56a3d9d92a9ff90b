"""A denoiser's passes: as one graph, or block by block if its network has a `stream`."""

from collections.abc import Mapping, Sequence

import numpy as np
from mindspore import Parameter, Tensor, nn, ops

from mindone_opensora.backend import device
from mindone_opensora.backend.graph import Field, Graph, Method, dtype_name
from mindone_opensora.diffusion.loss import Denoiser, PredictionLoss
from mindone_opensora.diffusion.staged import StagedDenoiser
from mindone_opensora.layers.blocks import Tensors
from mindone_opensora.layers.streaming import Axes, BlockStream, Inputs

Named = Mapping[str, np.ndarray | Tensor]
_TOKENS = "tokens of the last block"


class _Embed(nn.Cell):
    def __init__(self, denoiser: StagedDenoiser) -> None:
        super().__init__(auto_prefix=False)
        self.denoiser = denoiser

    def construct(self, noisy: Tensor, timestep: Tensor, *conditions: Tensor) -> tuple[Tensors, tuple[Axes, ...]]:
        tokens, others, _ = self.denoiser.embed(noisy, timestep, conditions)
        constant_axes: tuple[Axes, ...] = ()
        for tensor in (tokens,) + others:  # loops, because a graph returns lists through the interpreter
            constant: tuple[bool, ...] = ()
            for length in tensor.shape:
                constant += (ops.isconstant(length),)
            constant_axes += (constant,)
        return (tokens,) + others, constant_axes


class _Score(nn.Cell):
    """The head and the loss. `with_gradient` adds that of the scaled loss for the tokens."""

    def __init__(self, loss: PredictionLoss) -> None:
        super().__init__(auto_prefix=False)
        self.loss, self.first = loss, loss.inputs.index(loss.denoiser.fields[0])
        self.last = self.first + len(loss.denoiser.fields)
        self.differentiate = ops.value_and_grad(self.scaled, 0, has_aux=True)

    def construct(self, tokens: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        return self.loss.score(self.loss.denoiser.finish(tokens, *inputs[self.first : self.last]), *inputs)

    def scaled(self, tokens: Tensor, scale: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        loss, details = self.construct(tokens, *inputs)
        return loss * scale, loss, details

    def with_gradient(self, *inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        (_, loss, details), gradient = self.differentiate(*inputs)
        return loss, details, gradient


class Streamed:
    """The embeddings, the blocks one at a time, and then a cell that takes their tokens and these `fields`."""

    def __init__(self, denoiser: Denoiser, ending: nn.Cell, fields: Sequence[Field], dynamic: bool) -> None:
        assert isinstance(denoiser, StagedDenoiser)
        self.stream: BlockStream = denoiser.network.stream
        self._embed = Graph(_Embed(denoiser), denoiser.fields, dynamic)
        self._ending, self._fields, self._dynamic = ending, fields, dynamic
        self._end: Graph | None = None

    def run(self, batch: Named, saved: list[list[Tensor]] | None) -> tuple[Inputs, Tensor | Tensors]:
        (tokens, *others), constant_axes = self._embed(batch)
        inputs = Inputs(tokens, others, constant_axes)
        tokens = self.stream.forward(inputs, saved)
        if self._end is None:
            field = Field(_TOKENS, dtype_name(tokens.dtype), ("B", _TOKENS, tokens.shape[2]))
            self._end = Graph(self._ending, [field, *self._fields], self._dynamic)
        result = self._end({**batch, _TOKENS: tokens})
        device.discard([tokens])
        return inputs, result

    def __call__(self, batch: Named) -> Tensor | Tensors:
        return self.run(batch, None)[1]


class Prediction:
    """Whether the network has a stream is known only when it first runs."""

    def __init__(self, denoiser: Denoiser, dynamic: bool, title: str) -> None:
        self._denoiser, self._dynamic, self._title = denoiser, dynamic, title
        self._run: Graph | Streamed | None = None

    def __call__(self, batch: Named) -> Tensor:
        denoiser = self._denoiser
        if self._run is None and hasattr(denoiser.network, "stream"):
            self._run = Streamed(denoiser, Method(denoiser, "finish"), denoiser.fields, self._dynamic)
        elif self._run is None:
            self._run = Graph(denoiser, denoiser.fields, self._dynamic, self._title)
        return self._run(batch)


def streamed_loss(loss: PredictionLoss) -> Streamed:
    return Streamed(loss.denoiser, _Score(loss), loss.inputs, dynamic=True)


class _Pack(nn.Cell):
    def __init__(self, pack: nn.Cell) -> None:
        super().__init__(auto_prefix=False)
        self.pack = pack

    def construct(self, *gradients: Tensor) -> Tensors:
        return self.pack(gradients)


class StreamedGradients:
    """Gives the loss, its details, and what `pack` makes of the gradients. `scale` is the input that scales them."""

    def __init__(
        self, loss: PredictionLoss, scale: Field, trained: Sequence[Parameter], pack: nn.Cell, dynamic: bool
    ) -> None:
        self._pass = Streamed(loss.denoiser, Method(_Score(loss), "with_gradient"), (scale, *loss.inputs), dynamic)
        self._trained, self._pack = trained, _Pack(pack)

    def __call__(self, batch: Named) -> Tensors:
        saved: list[list[Tensor]] = []
        inputs, (loss, details, gradient) = self._pass.run(batch, saved)
        return loss, details, *self._pack(*self._pass.stream.backward(inputs, saved, gradient, self._trained))
