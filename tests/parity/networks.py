"""Networks filled with a case's formula weights."""

import json

from mindspore import Tensor

from mindone_opensora.backend.kernels import PORTABLE
from mindone_opensora.recipes import loading
from mindone_opensora.weights.store import Weights
from tests.reference_cases import weight_formula

_built = {}


def formula_weights(case):
    formula = weight_formula()
    shapes = {name: tuple(shape) for name, shape in case.manifest.items() if name not in formula.COMPUTED}
    return Weights("formula", shapes, lambda name: formula.make_weight(name, shapes[name], case["weight_seed"]))


def network_of(case, config_class, network_class):
    """Small networks are shared between cases, and their compiled graphs with them."""
    key = json.dumps([network_class.__name__, case["config"], case["manifest"], case["weight_seed"]], sort_keys=True)
    if key in _built:
        return _built[key]
    network = network_class(loading.parse_architecture(config_class, case["config"], case.path.name), PORTABLE)
    assert loading.network_shapes(network) == {name: tuple(shape) for name, shape in case.manifest.items()}
    loading.load_into(network, formula_weights(case))
    if not case.full_size:
        _built[key] = network
    return network


def inputs_of(case, *names):
    return {name: Tensor(case.tensors[f"in.{name}"]) for name in names if f"in.{name}" in case.tensors}
