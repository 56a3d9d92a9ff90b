"""Holds the blocks' linear layers in int8, for sampling and under a LoRA. Their weights are rounded as they load."""

import logging

import mindspore as ms
import numpy as np
from mindspore import nn

from mindone_opensora.backend.kernels import Kernels
from mindone_opensora.backend.kernels.int8 import LARGEST, FusedProduct
from mindone_opensora.layers.lora import block_layers
from mindone_opensora.layers.parameter import ONES, named_parameters, parameter

log = logging.getLogger(__name__)

SCALE = "int8_scale"  # ends the name of a layer's scales
_ROWS_AT_ONCE = 32  # few enough to stay in the processor's cache


def quantise(network: nn.Cell, kernels: Kernels) -> nn.Cell:
    """Call it before the network is sharded, loaded or compiled. Layers that are sensitive, or lack a bias, stay."""
    for _, layer in block_layers(network).values():
        if not layer.is_sensitive and layer.bias is not None:
            shape, draw = layer.weight.shape, layer.weight.draw
            layer.weight = parameter(shape, ms.int8, draw, trainable=False)
            layer.int8_scale = parameter(shape[:1], ms.float32, ONES, trainable=False)
            layer.product = kernels.int8_product()
    for block in network.units():
        if hasattr(block, "cell_init_args"):  # by which `lazy_inline` shares graphs
            block.cell_init_args += "int8"
    for name, each in named_parameters(network).items():
        each.name = name
    return network


def warn_if_slow(kernels: Kernels) -> None:
    if not isinstance(kernels.int8_product(), FusedProduct):
        log.warning("int8 saves no time here, since its kernels need a 910B or later, and bf16 or fp16.")


def rounded(weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a weight [outputs, inputs] in int8, and each output's scale."""
    whole_numbers, scales = np.empty(weight.shape, np.int8), np.empty(len(weight), np.float32)
    for start in range(0, len(weight), _ROWS_AT_ONCE):
        own = slice(start, start + _ROWS_AT_ONCE)
        rows = weight[own].astype(np.float32)
        scales[own] = np.abs(rows).max(1) / LARGEST
        with np.errstate(invalid="ignore"):  # a weight that is not finite shows in its scale
            whole_numbers[own] = np.rint(rows / np.where(scales[own] > 0, scales[own], 1)[:, None])
    return whole_numbers, scales
