"""What the released per-frame VAEs and LPIPS make of some frames. As a script, it computes on a card."""

import sys

import numpy as np

from mindone_opensora.backend import device
from mindone_opensora.config.autoencoders import LpipsConfig, TilingConfig
from mindone_opensora.config.encoders import VaeConfig
from mindone_opensora.config.schema import RuntimeConfig
from mindone_opensora.config.tools import ReconstructionConfig
from mindone_opensora.encoders.lpips import Perceptual
from mindone_opensora.modeling.autoencoder import open_vae

VAES = ("sd-vae-ft-ema", "sdxl-vae")


def results(pixels, dtype):
    found, perceptual = {}, Perceptual(LpipsConfig(), dtype)
    for name in VAES:
        vae = open_vae(VaeConfig(vae_checkpoint=f"stabilityai/{name}", vae_dtype=dtype), None)
        found[f"{name} mean"], found[f"{name} deviation"] = np.split(vae.moments(pixels[None])[0].swapaxes(0, 1), 2, 1)
        found[f"{name} pixels"] = vae.round_trip(ReconstructionConfig(), TilingConfig())(pixels)
        found[f"{name} lpips"] = perceptual.distance(pixels, found[f"{name} pixels"])
        vae.release()
    return found


if __name__ == "__main__":
    device.start(RuntimeConfig(device_target="Ascend"))
    np.savez(sys.argv[2], **results(np.load(sys.argv[1]), "bf16"))
