"""Rectified flow on per-frame latents. Every latent pixel is a token, and one more holds the text and the time."""

import math
from dataclasses import dataclass
from functools import partial

import mindspore as ms
import numpy as np
from mindspore import nn, ops

from mindone_opensora.backend.graph import Field, dtype_name
from mindone_opensora.diffusion import solvers
from mindone_opensora.encoders.frame_autoencoder import FrameAutoencoder
from mindone_opensora.layers.embeddings import ScalarEmbedder
from mindone_opensora.layers.linear import Linear
from mindone_opensora.modeling import diffusion
from mindone_opensora.modeling.encoders import TextEncoder
from mindone_opensora.parallel.sequence import HeadSplit
from mindone_opensora.parallel.topology import ALONE
from toy_family import ToyFormat

HEAD = 16


@dataclass(frozen=True)
class ToyConfig:
    kind = ToyFormat.name
    depth: int
    heads: int
    latent_channels: int
    caption_channels: int
    model_max_length: int


class Block(nn.Cell):
    def __init__(self, heads, kernels, group):
        super().__init__()
        self.qkv, self.proj = (
            Linear(heads * HEAD, 3 * heads * HEAD, kernels),
            Linear(heads * HEAD, heads * HEAD, kernels),
        )
        self.sequence, self.attend = HeadSplit(group, kernels, heads, 1), kernels.attention(HEAD, heads)
        self.heads, self.thirds = heads, ops.Split(2, 3)

    def construct(self, x, video_rows):
        parts = self.thirds(self.qkv(x).reshape(x.shape[0], x.shape[1], 3 * self.heads, HEAD))
        query, key, value = [self.sequence.to_heads(part, video_rows.shape[0]) for part in parts]
        return x + self.proj(self.sequence.to_tokens(self.attend(query, key, value, None)).reshape(x.shape))


class ToyNetwork(nn.Cell):
    config_class = ToyConfig

    def __init__(self, config, kernels, group=ALONE):
        super().__init__()
        self.config, self.compute_dtype, width = config, kernels.dtype, config.heads * HEAD
        self.pixels, self.text = (Linear(n, width, kernels) for n in (config.latent_channels, config.caption_channels))
        self.time, self.out = ScalarEmbedder(width, kernels), Linear(width, config.latent_channels, kernels)
        self.toy_blocks = nn.CellList([Block(config.heads, kernels, group) for _ in range(config.depth)])
        self.sequence = HeadSplit(group, kernels, config.heads, 1)

    def units(self):
        return list(self.toy_blocks)


class ToyStages(diffusion.Stages):
    def __init__(self, network):
        tokens = Field("tokens", dtype_name(network.compute_dtype), ("B", "N", network.config.heads * HEAD))
        super().__init__(network, [Field("text", "float32", ("B", network.config.caption_channels))], tokens)

    def embed(self, latents, timestep, conditions):
        network = self.denoiser
        rows = latents.reshape(latents.shape[0], latents.shape[1], -1).transpose(0, 2, 1)
        first = network.text(conditions[0].astype(network.compute_dtype)) + network.time(timestep)
        tokens = ops.cat((first.expand_dims(1), network.pixels(rows.astype(network.compute_dtype))), 1)
        return network.sequence.split(tokens), (latents, ops.zeros((rows.shape[1],), ms.float32))

    def blocks(self, tokens, context):
        for block in self.denoiser.toy_blocks:
            tokens = block(tokens, context[1])
        return tokens

    def head(self, tokens, context):
        rows = self.denoiser.sequence.join(self.denoiser.out(tokens[:, 1:]).astype(ms.float32), context[1].shape[0])
        return rows.transpose(0, 2, 1).reshape(context[0].shape)


class ToyLoss(diffusion.Loss):
    def construct(self, latents, noise, timestep, text):
        error = self.denoiser(solvers.add_noise(latents, noise, timestep), timestep, text) - (latents - noise)
        by_sample = (error * error).reshape(latents.shape[0], -1).mean(1)
        return by_sample.mean(), by_sample


def pooled(texts):
    return {"text": np.stack([rows.mean(0) for rows in texts])}


class Toy(diffusion.DiffusionModel):
    name, samplers, lora_targets = "the toy", ("rflow",), ("qkv", "proj")
    architecture_class, vae_class = ToyConfig, FrameAutoencoder

    @classmethod
    def for_training(cls, config, start):
        architecture = start.architecture(ToyConfig) or ToyConfig(**ToyFormat.released)
        return cls(architecture, TextEncoder(config.text, architecture.model_max_length), FrameAutoencoder(config.vae))

    def activations(self, shape, shards, lora):
        tokens = shape.samples * math.prod(self.vae.space.latent_size(*shape[1:])) // shards
        return diffusion.Activations(tokens, self.architecture.heads * HEAD, self.architecture.depth, 12, 6)

    def flops(self, shape, text_tokens):
        tokens, width, depth, *_ = self.activations(shape._replace(samples=1), 1, None)
        return 6 * depth * shape.samples * tokens * width * (4 * width + 2 * tokens)

    def loss(self, denoiser, shapes):
        stages, drawn = ToyStages(denoiser), [diffusion.latent_field(n, denoiser.config) for n in ("latents", "noise")]
        return ToyLoss(stages, (*drawn, *diffusion.sample_fields("timestep"), *stages.inputs))

    def training_inputs(self, clips, rng):
        noise, times = rng.standard_normal(clips.latents.shape), solvers.draw_times(rng, len(clips.texts), "uniform")
        return {"latents": clips.latents, "noise": noise, "timestep": times, **pooled(clips.texts)}

    def validation_inputs(self, inputs, share, shape):
        return inputs | {"timestep": np.full(len(inputs["latents"]), share * solvers.END_TIME)}

    def stages(self, denoiser, settings):
        return ToyStages(denoiser)

    def conditions(self, settings, prompts):
        return pooled(prompts.texts), pooled([prompts.negative] * len(prompts.texts))

    def steps(self, settings, predict, latents, edit_ratios, noise):
        times = solvers.sampling_times(settings.steps, np.ones(len(latents)))
        return solvers.euler_steps(predict, latents, times, edit_ratios, partial(noise, 0))

    def process(self, settings):
        return solvers.flow_process()

    def step_weights(self, settings):
        return np.ones(settings.steps)
