"""Wan's transformer as a denoiser. It predicts data minus noise, as the shared flow does."""

from mindspore import Tensor, nn, ops

from mindone_opensora.backend.graph import Field
from mindone_opensora.diffusion.loss import NOISY_FRAMES, Denoiser


class WanDenoiser(Denoiser):
    """With `by_frame`, some frames may be given, and have the time 0."""

    def __init__(self, network: nn.Cell, by_frame: bool) -> None:
        config = network.config
        inputs = [Field("text", "float32", ("B", config.text_len, config.text_dim))]
        if config.takes_image:
            inputs.append(Field("image", "float32", ("B", config.in_channels - config.out_channels, "T", "H", "W")))
        if config.image_dim:
            inputs.append(Field("image_tokens", "float32", ("B", "P", config.image_dim)))
        if by_frame:
            inputs.append(NOISY_FRAMES)
        super().__init__(network, inputs)
        self.image_at, self.tokens_at, self.mask_at = map(self.place, ("image", "image_tokens", "x_mask"))

    def predict(self, noisy: Tensor, timestep: Tensor, conditions: tuple[Tensor, ...]) -> Tensor:
        x = noisy if self.image_at is None else ops.cat((noisy, conditions[self.image_at]), 1)
        image_tokens = None if self.tokens_at is None else conditions[self.tokens_at]
        times, choice = timestep.reshape(-1, 1), None
        if self.mask_at is not None:
            is_noisy = conditions[self.mask_at].expand_dims(2)
            times, choice = ops.cat((times, times * 0), 1), ops.cat((is_noisy, 1 - is_noisy), 2)
        return -self.network.predict(x, times, conditions[0], image_tokens, choice)
