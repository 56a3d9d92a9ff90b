"""Times our T5 and per-frame VAE beside transformers and diffusers, on the CPU and with the same weights.

Needs the `bench` extra: python tools/bench_peers.py
"""

import os
import time
from collections.abc import Callable

import numpy as np

os.environ.setdefault("GLOG_v", "3")

import diffusers
import torch
import transformers

from mindone_opensora import load_model
from mindone_opensora.backend import device, kernels
from mindone_opensora.backend.graph import Field, Graph, to_array
from mindone_opensora.config.schema import RuntimeConfig
from mindone_opensora.families.opensora.autoencoder import VideoCodec
from mindone_opensora.families.opensora.vae import PRESETS
from mindone_opensora.modeling import loading
from mindone_opensora.modeling.autoencoder import draw_latents

T5 = "google/flan-t5-small"
ROUNDS = 3


def compare(name: str, ours: Callable[[], np.ndarray], theirs: Callable[[], torch.Tensor]) -> None:
    """The best of a few alternating rounds, after one that compiles and checks the values."""
    expected = theirs().numpy()
    gap = np.abs(ours() - expected).max() / np.abs(expected).max()
    seconds = np.empty((ROUNDS, 2))
    for row, column in np.ndindex(seconds.shape):
        started = time.perf_counter()
        (ours, theirs)[column]()
        seconds[row, column] = time.perf_counter() - started
    own, peer = seconds.min(0)
    print(f"{name}: {own:.2f} s, against {peer:.2f} s on PyTorch ({own / peer:.2f}x); outputs differ by {gap:.0e}")


def text_encoder(rng: np.random.Generator) -> None:
    batch = {"input_ids": rng.integers(3, 32000, (4, 300)), "attention_mask": np.ones((4, 300), np.int64)}
    ours = Graph(load_model(T5), [Field(name, "int32", ("B", "L")) for name in batch])
    theirs = transformers.T5EncoderModel.from_pretrained(T5).eval()
    inputs = {name: torch.from_numpy(values) for name, values in batch.items()}
    compare(f"{T5}, 4 x 300 tokens", lambda: to_array(ours(batch)), lambda: theirs(**inputs).last_hidden_state)


def per_frame_vae(rng: np.random.Generator) -> None:
    vae = loading.build_network(PRESETS["full"], kernels.PORTABLE)
    spatial, config = vae.spatial_vae.module, vae.config.vae_2d
    weights = loading.random_weights(spatial, 0)
    loading.load_into(spatial, weights)
    theirs = diffusers.AutoencoderKL(
        block_out_channels=config.block_out_channels,
        layers_per_block=config.layers_per_block,
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
    ).eval()
    theirs.load_state_dict({name: torch.from_numpy(weights.read(name)) for name in weights.shapes})
    codec, frame = VideoCodec(vae, 1), rng.uniform(-1, 1, (1, 3, 1, 256, 256)).astype(np.float32)
    latents = draw_latents(codec.frame_moments(frame), None)
    compare(
        "Per-frame VAE, encoding 256 x 256",
        lambda: draw_latents(codec.frame_moments(frame), None)[:, :, 0],
        lambda: theirs.encode(torch.from_numpy(frame[:, :, 0])).latent_dist.mean,
    )
    compare(
        "Per-frame VAE, decoding 256 x 256",
        lambda: codec.decode_frames(latents)[:, :, 0],
        lambda: theirs.decode(torch.from_numpy(latents[:, :, 0])).sample,
    )


if __name__ == "__main__":
    device.start(RuntimeConfig(device_target="CPU"))
    with torch.no_grad():
        text_encoder(np.random.default_rng(0))
        per_frame_vae(np.random.default_rng(0))
