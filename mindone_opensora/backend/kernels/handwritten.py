"""Bases for cells whose gradients are written by hand, and which may stand in a recomputed block.

MindSpore tells the passes apart by the names of scopes. It takes a `bprop` in a recomputed cell for part of the
forward pass, and then keeps every input that it reads.
"""

from mindspore import nn


class Differentiated(nn.Cell):
    """Its `bprop` must do nothing but call a `Backward`. Its `construct` is recomputed along with its caller."""

    def get_scope(self) -> str:
        return f"Default/{type(self).__name__}"


class Backward(nn.Cell):
    """Call primitives here, not functions or a tensor's methods, which keep the scope of their first caller.

    Every primitive that reads the forward pass must depend on the incoming gradient, if need be through `Depend`.
    Recomputation waits for the inputs of the first of them, and otherwise starts too early or forms a cycle.
    """

    def get_scope(self) -> str:
        return f"Gradients/{type(self).__name__}"
