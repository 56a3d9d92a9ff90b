"""Compares the tensors of some weights with those that a model needs."""

from collections.abc import Collection, Mapping, Sequence

from mindone_opensora.base.errors import UserError, listing
from mindone_opensora.weights.identify import prefix_advice, recognise
from mindone_opensora.weights.store import Weights

_LISTED = 20


def check_tensors(weights: Weights, expected: Mapping[str, Sequence[int]], optional: Collection[str] = ()) -> None:
    """Raise one error that lists every kind of difference. An `optional` tensor may be absent from either side."""
    found = weights.shapes
    differences = {
        "Missing": [name for name in expected if name not in found and name not in optional],
        "Extra": [name for name in found if name not in expected and name not in optional],
        "Misshapen": [
            f"{name} is {tuple(found[name])} instead of {tuple(shape)}"
            for name, shape in expected.items()
            if name in found and tuple(found[name]) != tuple(shape)
        ],
    }
    lines = [f"{label} ({len(names)}): {listing(names, _LISTED)}." for label, names in differences.items() if names]
    if not lines:
        return
    stored_as = recognise(found)
    if stored_as and stored_as.why_partial(found):
        remedy = stored_as.why_partial(found)
    elif differences["Missing"]:
        remedy = prefix_advice(found, lambda shapes: any(name in expected for name in shapes))
        remedy = remedy or "The file may be truncated, or its config may describe another model."
    else:
        remedy = "Check that the weights and the config belong together."
    raise UserError("\n  ".join([f"The tensors of {weights.origin} do not match the model.", *lines]), remedy)
