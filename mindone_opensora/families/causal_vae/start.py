"""What CausalVAE training can start from: a per-frame VAE, and an earlier discriminator."""

import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np

from mindone_opensora.base.errors import UserError
from mindone_opensora.families.causal_vae.formats import trained_discriminator
from mindone_opensora.weights import names
from mindone_opensora.weights.lazy import LazyTensor, as_weights, tensors_of, with_tensors
from mindone_opensora.weights.pth import read_pth
from mindone_opensora.weights.run import is_run, newest_checkpoint
from mindone_opensora.weights.store import Weights

DISCRIMINATOR = "discriminator"  # the objective's name in a run


def _in_last_frame(kernel: LazyTensor, frames: int) -> np.ndarray:
    return np.pad(kernel.read().astype(np.float32)[:, :, None], ((0, 0), (0, 0), (frames - 1, 0), (0, 0), (0, 0)))


def inflated(weights: Weights, expected: Mapping[str, tuple[int, ...]]) -> Weights:
    """A per-frame VAE under the CausalVAE's names. Each 3D kernel starts by looking at the current frame alone."""
    tensors = names.from_port(names.to_port(tensors_of(weights)), weights.origin)
    for name, shape in expected.items():
        flat_name = re.sub(r"\.conv\.(weight|bias)$", r".\1", name)
        if name not in tensors and flat_name in tensors:
            tensor = tensors[name] = tensors.pop(flat_name)
            if len(shape) == 5 and len(tensor.shape) == 4:
                grown = (*tensor.shape[:2], shape[2], *tensor.shape[2:])
                tensors[name] = LazyTensor(grown, np.dtype(np.float32), partial(_in_last_frame, tensor, shape[2]))
    return with_tensors(weights, tensors)


def open_discriminator(source: str) -> Weights:
    """From a run, or from a checkpoint of Open-Sora-Plan's trainer."""
    path, remedy = Path(source), "Set disc_checkpoint to a run that trained one, or leave it unset."
    if is_run(path):
        checkpoint = newest_checkpoint(path)
        if DISCRIMINATOR not in checkpoint.record["objectives"]:
            raise UserError(f"{checkpoint.path} holds no discriminator.", remedy)
        checkpoint.main_objective = DISCRIMINATOR
        return checkpoint.weights(ema=False)
    if not path.is_file():
        raise UserError(f"disc_checkpoint {source} is neither a run nor a file.", "Check the path.")

    def choose(saved: object) -> dict[str, object]:
        if state := trained_discriminator(saved):
            return {name: value for name, value in state.items() if name.endswith((".weight", ".bias"))}
        raise UserError(f"{path} holds no discriminator.", remedy)

    return as_weights(source, read_pth(path, choose=choose).tensors)
