"""The weights from which a new Open-Sora VAE trains.

Under PyTorch's usual draws the encoder's output starts far below the posterior's noise. Training then stalls until one
channel has grown out of that noise, and the other channels stay unused.
"""

import dataclasses
import math

import numpy as np
from mindspore import nn

from mindone_opensora.modeling import loading
from mindone_opensora.weights.store import Weights

_LOG_VARIANCE = -10.0
_KEEPS_VARIANCE = math.sqrt(3)  # the usual draw has a third of the variance that passes a signal on unchanged
_OUTPUT_GAIN = 0.1


def _shaped(name: str, drawn: np.ndarray) -> np.ndarray:
    is_bias = name.endswith("bias")
    if ".quant_conv." in name and is_bias:
        return np.repeat(np.array([0, _LOG_VARIANCE], drawn.dtype), len(drawn) // 2)
    if "quant_conv." in name and not is_bias:
        return np.eye(len(drawn), drawn.shape[1], dtype=drawn.dtype).reshape(drawn.shape)
    if is_bias or ".to_out." in name or ("res" in name and ".conv2." in name):  # each residual branch starts silent
        return np.zeros_like(drawn)
    if not name.endswith("weight") or drawn.ndim < 4:
        return drawn
    return drawn * np.float32(_KEEPS_VARIANCE * (_OUTPUT_GAIN if ".decoder.conv_out." in name else 1))


def new_weights(vae: nn.Cell, seed: int) -> Weights:
    drawn = loading.random_weights(vae, seed)
    return dataclasses.replace(drawn, read=lambda name: _shaped(name, drawn.read(name)))
