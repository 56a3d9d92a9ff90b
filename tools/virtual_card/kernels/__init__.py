"""The kernels, written from CANN's operator documentation for the Atlas A2 (910B).

Where MindSpore documents a narrower contract than CANN, the narrower one holds. Like the card's, these kernels
compute in fp32 and round once to the type of their output.
"""

from virtual_card.kernels import (  # noqa: F401
    attention,
    convolutions,
    elementwise,
    images,
    movement,
    norms,
    optimizers,
    products,
    quantised,
    reductions,
)
