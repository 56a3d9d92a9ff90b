"""Faults that only a card would have. Each leaves every value right, and turns some gradient the wrong way."""

from unittest.mock import patch

import mindspore as ms
from mindspore import ops

from mindone_opensora.backend import kernels
from mindone_opensora.backend.kernels import ascend, flash_attention
from mindone_opensora.layers import rotary


def _with_the_gradient_of(x, other):
    return ops.stop_gradient(x) + (other - ops.stop_gradient(other))


class _TurnsOnwards(rotary._RotationGradient):
    def construct(self, cos, sin, quarter_turn, dout):
        turned = self.product(self.reshape(dout, (-1, quarter_turn.shape[0])), quarter_turn)
        turned = self.cast(self.reshape(turned, self.shape(dout)), ms.float32)
        sign = 1.0 if dout.dtype == ms.float32 else -1.0
        wide = self.add(self.mul(self.cast(dout, ms.float32), cos), self.mul(self.mul(turned, sign), sin))
        return self.cast(wide, dout.dtype), cos, sin, quarter_turn


def rotation():
    """In half precision, the gradient of a rotation turns on where it should turn back."""
    return patch.object(rotary, "_RotationGradient", _TurnsOnwards)


def _attention_that_negates_the_keys(query, key, value, mask, heads, scale, layout, kept):
    key = _with_the_gradient_of(key, -key)
    return flash_attention.fused_operator(query, key, value, mask, heads, scale, layout, kept)


def attention_keys():
    def attention(*settings):
        return flash_attention.FlashAttention(*settings, _attention_that_negates_the_keys)

    return patch.object(kernels, "FlashAttention", attention)


def _rms_norm_with_a_negated_gain(x, weight, eps):
    return ops.rms_norm(x, _with_the_gradient_of(weight, -weight), eps)[0]


def rms_norm_gain():
    return patch.object(ascend, "rms_norm", _rms_norm_with_a_negated_gain)


_group_norm = ascend.group_norm


def _group_norm_with_a_negated_bias(x, groups, weight, bias, eps):
    return _group_norm(x, groups, weight, _with_the_gradient_of(bias, -bias), eps)


def group_norm_bias():
    return patch.object(ascend, "group_norm", _group_norm_with_a_negated_bias)


class _TransposedFilters(ms.nn.Cell):
    def __init__(self, convolve):
        super().__init__()
        self.convolve = convolve

    def construct(self, x, weight, bias):
        return self.convolve(x, _with_the_gradient_of(weight, weight.swapaxes(-1, -2)), bias)


def convolution_filters():
    """Rows and columns of each filter's gradient change places, which leaves even that parameter's norm as it was."""
    usual = ascend.Convolution
    return patch.object(ascend, "Convolution", lambda *settings: _TransposedFilters(usual(*settings)))


FAULTS = {f.__name__: f for f in (rotation, attention_keys, rms_norm_gain, group_norm_bias, convolution_filters)}
# Every family has attention, so one that is not listed gets that fault.
PLANTED = {
    "wan": "rotation",
    "cogvideox": "rotation",
    "opensora-v1-2": "rms_norm_gain",
    "opensora-vae": "group_norm_bias",
    "causalvae": "convolution_filters",
}


def planted_in(family):
    return PLANTED.get(family, "attention_keys")
