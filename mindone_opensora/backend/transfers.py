"""Copies between the host and the card, which run beside the card's work. On the CPU there is nothing to copy.

A graph begins by waiting for all of MindSpore's streams, so these copies take one of their own, straight from CANN.
The host's end must be page-locked, and until `wait` returns nothing may free or change either end. The dry run has no
CANN, so there a copy only takes its room.
"""

import ctypes
from collections.abc import Sequence
from functools import cache

import mindspore as ms
from mindspore import Tensor, mint

from mindone_opensora.backend import device, standins

_TO_THE_CARD, _TO_THE_HOST = 1, 2  # of aclrtMemcpyKind


def _has_card() -> bool:
    return device.current() == "Ascend"


def _copies() -> bool:
    return _has_card() and not device.is_simulated()


def are_possible() -> bool:
    """MindSpore's older versions may lack page-locked tensors, and are untried."""
    return not _has_card() or device.version() >= (2, 10)


@cache
def _cann() -> ctypes.CDLL:
    return ctypes.CDLL(standins.LIBRARY)


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_cann(), name)(*arguments):
        raise RuntimeError(f"CANN's {name} failed with the status {status}.")


@cache
def _stream() -> ctypes.c_void_p:
    _call("aclrtCreateStream", ctypes.byref(stream := ctypes.c_void_p()))
    return stream


def _start(targets: Sequence[Tensor], sources: Sequence[Tensor], direction: int) -> None:
    if not (_copies() and sources):
        return
    if not all(source.is_contiguous() for source in sources):
        raise ValueError("Only contiguous tensors can be copied.")
    ends = [
        (target.data_ptr(), source.data_ptr(), source.nbytes) for target, source in zip(targets, sources, strict=True)
    ]
    ms.runtime.current_stream().synchronize()  # it may still write a source, or read what a target's memory held
    for target, source, size in ends:
        length = ctypes.c_size_t(size)
        _call(
            "aclrtMemcpyAsync", ctypes.c_void_p(target), length, ctypes.c_void_p(source), length, direction, _stream()
        )


def page_locked(tensor: Tensor) -> Tensor:
    return tensor.pin_memory() if _copies() else tensor


def to_host(tensors: Sequence[Tensor], into: list[Tensor] | None = None) -> list[Tensor]:
    """`into` is an earlier result for tensors of the same shapes, which may be overwritten."""
    if not _has_card():
        return list(tensors)
    if not are_possible():
        return [Tensor(tensor.asnumpy(), tensor.dtype) for tensor in tensors]
    targets = into or [mint.empty(each.shape, dtype=each.dtype, device="CPU", pin_memory=_copies()) for each in tensors]
    if all(tensor.device != "CPU" for tensor in tensors):
        _start(targets, tensors, _TO_THE_HOST)
    else:  # as an optimizer is that has left the card
        for target, tensor in zip(targets, tensors, strict=True):
            target.asnumpy()[...] = tensor.asnumpy()
    return targets


def to_card(tensors: Sequence[Tensor]) -> list[Tensor]:
    if not _has_card():
        return list(tensors)
    targets = [mint.empty(each.shape, dtype=each.dtype, device="Ascend") for each in tensors]
    _start(targets, tensors, _TO_THE_CARD)
    return targets


def wait() -> None:
    if _stream.cache_info().currsize:
        _call("aclrtSynchronizeStream", _stream())
