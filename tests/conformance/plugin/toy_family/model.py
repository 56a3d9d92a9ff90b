"""Rectified flow on per-frame latents. Every latent pixel is a token, and one more holds the text and the time."""

import math
from dataclasses import dataclass

import mindspore as ms
import numpy as np
from mindspore import nn, ops

from mindone_opensora.backend.graph import Field
from mindone_opensora.diffusion.loss import Denoiser
from mindone_opensora.encoders.frame_autoencoder import FrameAutoencoder
from mindone_opensora.encoders.text import TextEncoder
from mindone_opensora.layers.embeddings import ScalarEmbedder
from mindone_opensora.layers.linear import Linear
from mindone_opensora.modeling import diffusion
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


class ToyDenoiser(Denoiser):
    def predict(self, noisy, timestep, conditions):
        network = self.network
        rows = noisy.reshape(noisy.shape[0], noisy.shape[1], -1).transpose(0, 2, 1)
        first = network.text(conditions[0].astype(network.compute_dtype)) + network.time(timestep)
        tokens = ops.cat((first.expand_dims(1), network.pixels(rows.astype(network.compute_dtype))), 1)
        tokens, video_rows = network.sequence.split(tokens), ops.zeros((rows.shape[1],), ms.float32)
        for block in network.toy_blocks:
            tokens = block(tokens, video_rows)
        rows = network.sequence.join(network.out(tokens[:, 1:]).astype(ms.float32), video_rows.shape[0])
        return rows.transpose(0, 2, 1).reshape(noisy.shape)


class Toy(diffusion.DiffusionModel):
    name, samplers, lora_targets = "the toy", ("rflow",), ("qkv", "proj")
    architecture_class, text_class, vae_class = ToyConfig, TextEncoder, FrameAutoencoder

    @classmethod
    def for_training(cls, config, start):
        architecture = start.architecture(cls.architecture_class) or cls.architecture_class(**ToyFormat.released)
        return cls(architecture, TextEncoder(config.text, architecture.model_max_length), FrameAutoencoder(config.vae))

    def activations(self, shape, shards, lora):
        tokens = shape.samples * math.prod(self.vae.space.latent_size(*shape[1:])) // shards
        return diffusion.Activations(tokens, self.architecture.heads * HEAD, self.architecture.depth, 12, 6)

    def flops(self, shape, text_tokens):
        tokens, width, depth, *_ = self.activations(shape._replace(samples=1), 1, None)
        return 6 * depth * shape.samples * tokens * width * (4 * width + 2 * tokens)

    def denoiser(self, network, shape, sampling):
        return ToyDenoiser(network, [Field("text", "float32", ("B", self.architecture.caption_channels))])

    def text_inputs(self, texts, length):
        return {"text": np.stack([rows.mean(0) for rows in texts])}
