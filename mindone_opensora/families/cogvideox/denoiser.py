"""CogVideoX's transformer as a denoiser. Latents are [B, C, T, H, W] and scaled, as everywhere outside it."""

from typing import Any

from mindspore import Tensor, nn, ops

from mindone_opensora.backend.graph import Field
from mindone_opensora.diffusion.staged import StagedDenoiser
from mindone_opensora.layers.blocks import Tensors, TokenLayout


class CogVideoXDenoiser(StagedDenoiser):
    """`frames` counts latent frames. It only decides whether a model's learned positions apply."""

    def __init__(self, network: nn.Cell, frames: int) -> None:
        config = network.config
        inputs = [Field("text", "float32", ("B", config.max_text_seq_length, config.text_embed_dim))]
        if config.takes_image:
            inputs.append(Field("image", "float32", ("B", config.out_channels, 1, "H", "W")))
        super().__init__(network, [*inputs, *config.table_fields(frames)])
        self.image_at, self.rotation_at, self.positions_at = map(self.place, ("image", "rotation", "positions"))

    def token_layout(self, frames: int, height: int, width: int) -> TokenLayout:
        side = self.network.side
        return TokenLayout(self.network.text_rows, frames // self.network.depth, height // side * (width // side))

    def network_inputs(self, noisy: Tensor, timestep: Tensor, conditions: Tensors) -> Any:
        x = noisy
        if self.image_at is not None:
            x = ops.cat((x, ops.cat((conditions[self.image_at], ops.zeros_like(x)), 2)[:, :, :-1]), 1)
        rotation = None if self.rotation_at is None else conditions[self.rotation_at]
        positions = None if self.positions_at is None else conditions[self.positions_at]
        return x.transpose(0, 2, 1, 3, 4), conditions[0], timestep, rotation, positions, None

    def predict(self, noisy: Tensor, timestep: Tensor, conditions: Tensors) -> Tensor:
        return self.network(*self.network_inputs(noisy, timestep, conditions)).transpose(0, 2, 1, 3, 4)

    def embed(self, noisy: Tensor, timestep: Tensor, conditions: Tensors) -> tuple[Tensor, Tensors, Any]:
        return self.network.embed(*self.network_inputs(noisy, timestep, conditions))

    def head(self, tokens: Tensor, for_head: Any) -> Tensor:
        return self.network.head(tokens, for_head).transpose(0, 2, 1, 3, 4)
