"""The switch for two things that MindSpore does not promise. It is off until a trial on the card has passed.

They are attention within CANN's limits instead of MindSpore's, and O1's fusion of matrix products, which is a beta.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import mindspore as ms

from mindone_opensora.backend import device

FLAGS, _FUSE_PRODUCTS = "MS_DEV_GRAPH_KERNEL_FLAGS", "--enable_cluster_ops=MatMul,BatchMatMul"

_is_on: bool | None = None  # None until a command decides
_has_set_flags = False


def use(is_on: bool | None) -> None:
    """Decide for the networks that are built from now on."""
    global _is_on, _has_set_flags
    _is_on = is_on
    if _has_set_flags:
        os.environ.pop(FLAGS, None)
        _has_set_flags = False


@contextmanager
def using(is_on: bool | None) -> Iterator[None]:
    before = _is_on
    use(is_on)
    try:
        yield
    finally:
        use(before)


def in_use() -> bool:
    return bool(_is_on)


def are_ruled_out() -> bool:
    """`plan` decides nothing, and counts on them."""
    return _is_on is False


def fuses() -> bool:
    """Whether graphs are fused, by a MindSpore in which the dry run has checked our forms for it."""
    compiles = ms.get_context("mode") == ms.GRAPH_MODE and ms.context.get_jit_config().get("jit_level") == "O1"
    return compiles and device.version() >= (2, 10)


def fuse_products() -> None:
    """MindSpore reads the variable whenever it compiles. A user's own value stands."""
    global _has_set_flags
    if FLAGS not in os.environ:
        os.environ[FLAGS], _has_set_flags = _FUSE_PRODUCTS, True
