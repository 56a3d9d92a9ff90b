"""A condition from outside the package: a second video for each clip. The rest makes the toy family take it."""

from dataclasses import dataclass

import numpy as np
from toy_family import FAMILY as TOY
from toy_family import ToyFormat, model

from mindone_opensora.backend.graph import Field
from mindone_opensora.diffusion.loss import latent_field
from mindone_opensora.media.video import read_clip
from mindone_opensora.modeling.condition import Condition


class Guide(Condition):
    columns = accepted = required = ("guide",)

    def __init__(self, vae):
        self.vae = vae

    def cache_key(self):
        return {"guide": "the posterior's mean"}

    def encode(self, media):
        return {"guide": np.stack([self.vae.encode(clip) for clip in media["guide"]])}

    def encoded_shapes(self, shape):
        return {"guide": (shape.samples, self.vae.space.channels, *self.vae.space.latent_size(*shape[1:]))}

    def for_training(self, given, drawn, rng):
        return {"guide": given["guide"] * (rng.random((len(given["guide"]), 1, 1, 1, 1)) > 0.1)}

    def for_sampling(self, batch, start):
        clips = [read_clip(request.files["guide"][0], batch.settings.size) for request in batch.requests]
        return self.encode({"guide": [clip[: batch.settings.frames] for clip in clips]})


@dataclass(frozen=True)
class GuidedConfig(model.ToyConfig):
    kind = "GuidedToy"


class GuidedNetwork(model.ToyNetwork):
    config_class = GuidedConfig


class GuidedDenoiser(model.ToyDenoiser):
    def predict(self, noisy, timestep, conditions):
        return super().predict(noisy + conditions[1], timestep, conditions)


class GuidedToy(model.Toy):
    architecture_class = GuidedConfig

    def __init__(self, architecture, text, vae):
        super().__init__(architecture, text, vae)
        self.conditions = [Guide(vae)]

    def denoiser(self, network, shape, sampling):
        text = Field("text", "float32", ("B", self.architecture.caption_channels))
        return GuidedDenoiser(network, [text, latent_field("guide", self.architecture.latent_channels)])


class GuidedFormat(ToyFormat):
    name, network, runner = GuidedConfig.kind, f"{__name__}:GuidedNetwork", f"{__name__}:GuidedToy"


FAMILY = TOY._replace(formats=[GuidedFormat()], opener=f"{__name__}:GuidedToy.for_training")
