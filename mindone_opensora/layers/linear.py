"""Linear layers, embeddings and the feed-forward block."""

from collections.abc import Callable

from mindspore import Parameter, Tensor, nn, ops

from mindone_opensora.backend.kernels import Kernels
from mindone_opensora.layers.parameter import ZEROS, Draw, normal, parameter, xavier

_add = ops.AddN()  # under dynamic shapes, the gradient of `+` would copy both ways in case it broadcast


class Whole(nn.Cell):
    """The `fetch` of a layer whose weight is not sharded. ZeRO-3 swaps it for a gather."""

    def construct(self, weight: Tensor) -> Tensor:
        return weight


class SiLU(nn.Cell):
    def construct(self, x: Tensor) -> Tensor:
        return ops.silu(x)


class Linear(nn.Cell):
    """`fuses` says that element-wise work follows, which a card can then do in the same kernel."""

    is_sensitive = False  # so that it is never held in int8

    def __init__(
        self, inputs: int, outputs: int, kernels: Kernels, bias: bool = True, draw: Draw = xavier, fuses: bool = False
    ) -> None:
        super().__init__()
        self.weight = parameter((outputs, inputs), kernels.dtype, draw)
        self.bias = parameter((outputs,), kernels.dtype, ZEROS) if bias else None
        self.fetch = Whole()
        self.product = kernels.product(fuses)
        self.adapters: nn.CellList | None = None  # `lora.attach` adds them
        self.int8_scale: Parameter | None = None  # `int8.quantise` adds it

    def construct(self, x: Tensor) -> Tensor:
        scale = () if self.int8_scale is None else (self.int8_scale,)
        result = self.product(x, self.fetch(self.weight), self.bias, *scale)
        if self.adapters is not None:
            for adapter in self.adapters:
                result = _add((result, adapter.lora_B(adapter(x))))
        return result


class StackedLinear(Linear):
    """Gives its output in equal parts, each [tokens, outputs]. It splits the weight, which is far smaller."""

    def __init__(self, inputs: int, outputs: int, parts: int, kernels: Kernels) -> None:
        super().__init__(inputs, parts * outputs, kernels)
        self.parts, self.split, self.split_bias = parts, ops.Split(0, parts), ops.Split(0, parts).recompute(False)

    def construct(self, x: Tensor) -> tuple[Tensor, ...]:
        x = x.reshape(-1, x.shape[-1])
        weights, biases = self.split(self.fetch(self.weight)), self.split_bias(self.bias)
        if self.int8_scale is None:
            results = [self.product(x, weights[i], biases[i]) for i in range(self.parts)]
        else:
            scales = self.split_bias(self.int8_scale)
            results = [self.product(x, weights[i], biases[i], scales[i]) for i in range(self.parts)]
        if self.adapters is not None:
            for adapter in self.adapters:
                narrow, up = adapter(x), adapter.lora_B
                widening = self.split(up.fetch(up.weight))
                results = [_add((results[i], up.product(narrow, widening[i], None))) for i in range(self.parts)]
        return tuple(results)


class Embedding(nn.Cell):
    def __init__(self, count: int, width: int, kernels: Kernels) -> None:
        super().__init__()
        self.weight = parameter((count, width), kernels.dtype, normal(1))

    def construct(self, ids: Tensor) -> Tensor:
        return ops.gather(self.weight, ids, 0)


class FeedForward(nn.Cell):
    def __init__(
        self, inputs: int, hidden: int, outputs: int, kernels: Kernels, output_draw: Draw = xavier, draw: Draw = xavier
    ) -> None:
        super().__init__()
        self.fc1 = Linear(inputs, hidden, kernels, draw=draw, fuses=True)
        self.fc2 = Linear(hidden, outputs, kernels, draw=output_draw, fuses=True)
        self.gelu, self.fc2.is_sensitive = kernels.gelu, True  # the activation gives it outliers

    def output_layer(self) -> Linear:
        return self.fc2

    def construct(self, x: Tensor) -> Tensor:
        return self.fc2(self.gelu(self.fc1(x)))


def exact_gelu(x: Tensor) -> Tensor:
    return 0.5 * x * (1 + ops.erf(x * 0.7071067811865476))


class _Widen(nn.Cell):
    def __init__(self, inputs: int, hidden: int, kernels: Kernels, gelu: Callable[..., Tensor]) -> None:
        super().__init__()
        self.proj, self.gelu = Linear(inputs, hidden, kernels, fuses=True), gelu

    def construct(self, x: Tensor) -> Tensor:
        return self.gelu(self.proj(x))


class DiffusersFeedForward(nn.Cell):
    """The same under diffusers' names, where a dropout stands between the two layers."""

    def __init__(self, inputs: int, hidden: int, outputs: int, kernels: Kernels, exact: bool = False) -> None:
        super().__init__()
        widen = _Widen(inputs, hidden, kernels, exact_gelu if exact else kernels.gelu)
        self.net = nn.SequentialCell([widen, Whole(), Linear(hidden, outputs, kernels, fuses=True)])
        self.output_layer().is_sensitive = True

    def output_layer(self) -> Linear:
        return self.net[-1]

    def construct(self, x: Tensor) -> Tensor:
        return self.net(x)
