"""Networks filled with a case's formula weights."""

import json
from functools import cache

import numpy as np
from mindspore import ParameterTuple, Tensor, nn, ops

from mindone_opensora.backend import fast_kernels
from mindone_opensora.backend.graph import Graph
from mindone_opensora.backend.kernels import PORTABLE, Bounds, select
from mindone_opensora.diffusion.loss import DenoisingLoss
from mindone_opensora.families.opensora.denoiser import ProjectedTextDenoiser, STDiTDenoiser
from mindone_opensora.layers.parameter import named_parameters
from mindone_opensora.modeling import loading
from mindone_opensora.sampling.sampler import Guided, SamplingGraphs
from mindone_opensora.weights.store import Weights
from tests.reference_cases import IN_BF16, weight_formula

_built = {}
if IN_BF16:
    fast_kernels.use(True)
# No case has more samples x frames, samples x sites or tokens than this.
KERNELS = select("case", "bf16").within(Bounds(256, 256, 4096)) if IN_BF16 else PORTABLE


def formula_weights(case):
    formula = weight_formula()
    shapes = {name: tuple(shape) for name, shape in case.manifest.items() if name not in formula.COMPUTED}
    return Weights("formula", shapes, lambda name: formula.make_weight(name, shapes[name], case["weight_seed"]))


def network_of(case, config_class, network_class):
    """Small networks are shared between cases, and their compiled graphs with them."""
    key = json.dumps([network_class.__name__, case["config"], case["manifest"], case["weight_seed"]], sort_keys=True)
    if key in _built:
        return _built[key]
    network = network_class(loading.parse_architecture(config_class, case["config"], case.path.name), KERNELS)
    assert loading.network_shapes(network) == {name: tuple(shape) for name, shape in case.manifest.items()}
    loading.load_into(network, formula_weights(case))
    if not case.full_size:
        _built[key] = network
    return network


def inputs_of(case, *names):
    return {name: Tensor(case.tensors[f"in.{name}"]) for name in names if f"in.{name}" in case.tensors}


class LossAndGradients(nn.Cell):
    def __init__(self, loss, parameters):
        super().__init__(auto_prefix=False)
        self.loss = loss
        self.differentiate = ops.value_and_grad(loss, None, ParameterTuple(parameters), has_aux=True)

    def construct(self, *inputs):
        return self.differentiate(*inputs)


@cache
def training_graph(model, variance_term=None):
    """With dynamic shapes and recomputation, as in training."""
    for block in model.units():
        block.recompute()
    trainable = {name: value for name, value in named_parameters(model).items() if value.requires_grad}
    loss = DenoisingLoss(STDiTDenoiser(model), variance_term and variance_term())
    return Graph(LossAndGradients(loss, trainable.values()), loss.inputs), list(trainable)


@cache
def sampling_graphs(model):
    return SamplingGraphs(ProjectedTextDenoiser(model), dynamic=True)


def guided_by_null_caption(model, conditions, scale, channels=None):
    kept = np.zeros(len(conditions["y"]))
    return Guided(
        sampling_graphs(model), conditions | {"dropped": kept}, {"dropped": 1 - kept}, lambda _: scale, channels
    )
