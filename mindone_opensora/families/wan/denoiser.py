"""Wan's transformer as a denoiser. It predicts data minus noise, as the shared flow does."""

from collections.abc import Sequence
from typing import Any

from mindspore import Tensor, nn, ops

from mindone_opensora.backend.graph import Field
from mindone_opensora.diffusion.loss import NOISY_FRAMES, latent_field
from mindone_opensora.diffusion.staged import StagedDenoiser
from mindone_opensora.layers.blocks import Tensors, TokenLayout


class WanDenoiser(StagedDenoiser):
    """With `by_frame`, some frames may be given, and have the time 0."""

    def __init__(self, network: nn.Cell, by_frame: bool, further: Sequence[Field] = ()) -> None:
        config = network.config
        inputs = [Field("text", "float32", ("B", config.text_len, config.text_dim)), *further]
        if config.takes_image:
            inputs.append(Field("image", "float32", ("B", config.in_channels - config.out_channels, "T", "H", "W")))
        if config.image_dim:
            inputs.append(Field("image_tokens", "float32", ("B", "P", config.image_dim)))
        if by_frame:
            inputs.append(NOISY_FRAMES)
        super().__init__(network, inputs)
        self.image_at, self.tokens_at, self.mask_at = map(self.place, ("image", "image_tokens", "x_mask"))

    def token_layout(self, frames: int, height: int, width: int) -> TokenLayout:
        _, rows, columns = self.network.patch
        return TokenLayout(0, frames, height // rows * (width // columns))

    def network_inputs(self, noisy: Tensor, timestep: Tensor, conditions: Tensors) -> Any:
        x = noisy if self.image_at is None else ops.cat((noisy, conditions[self.image_at]), 1)
        image_tokens = None if self.tokens_at is None else conditions[self.tokens_at]
        times, choice = timestep.reshape(-1, 1), None
        if self.mask_at is not None:
            is_noisy = conditions[self.mask_at].expand_dims(2)
            times, choice = ops.cat((times, times * 0), 1), ops.cat((is_noisy, 1 - is_noisy), 2)
        return x, times, conditions[0], image_tokens, choice

    def predict(self, noisy: Tensor, timestep: Tensor, conditions: Tensors) -> Tensor:
        return -self.network.predict(*self.network_inputs(noisy, timestep, conditions))

    def embed(self, noisy: Tensor, timestep: Tensor, conditions: Tensors) -> tuple[Tensor, Tensors, Any]:
        return self.network.embed(*self.network_inputs(noisy, timestep, conditions))

    def head(self, tokens: Tensor, for_head: Any) -> Tensor:
        return -self.network.head(tokens, for_head)


class VaceDenoiser(WanDenoiser):
    """Its tokens are the streams of the main blocks and of the branch."""

    def __init__(self, network: nn.Cell) -> None:
        control = latent_field("control", network.config.vace_in_channels)
        super().__init__(network, False, (control, Field("control_scales", "float32", (network.hints,))))

    def predict(self, noisy: Tensor, timestep: Tensor, conditions: Tensors) -> Tensor:
        return -self.network.directed(noisy, timestep.reshape(-1, 1), *conditions)

    def embed(self, noisy: Tensor, timestep: Tensor, conditions: Tensors) -> tuple[Any, Tensors, Any]:
        return self.network.embed_both(noisy, timestep.reshape(-1, 1), *conditions)

    def read_by(self, place: int, tokens: Any) -> Tensor:
        return self.network.read_by(place, tokens)

    def written_by(self, place: int, result: Tensor, tokens: Any) -> Any:
        return self.network.written_by(place, result, tokens)

    def head(self, tokens: Any, for_head: Any) -> Tensor:
        return -self.network.head(tokens[0], for_head)
