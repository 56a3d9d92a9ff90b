"""The wrapper's own logic, around a substitute that follows the operator's documented contract and nothing more."""

import mindspore as ms
import numpy as np
import pytest
from mindspore import Tensor, nn

from mindone_opensora.backend import kernels
from mindone_opensora.backend.kernels import flash_attention
from mindone_opensora.backend.kernels.flash_attention import FlashAttention
from mindone_opensora.base.errors import UserError

pytestmark = pytest.mark.usefixtures("graph_mode")
TO_HEADS_FIRST = {"BSND": (0, 2, 1, 3), "BNSD": (0, 1, 2, 3)}


def softmax_attention(query, key, value, scale, keep=None):
    """In float64, on [batch, heads, length, size]."""
    scores = scale * query.astype(np.float64) @ key.astype(np.float64).swapaxes(2, 3)
    if keep is not None:
        scores = np.where(keep[:, None, None], scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ value.astype(np.float64)


class Substitute:
    def __init__(self):
        self.calls = []

    def __call__(self, query, key, value, mask, heads, scale, layout, kept):
        assert mask is None
        assert query.dtype in (ms.float16, ms.bfloat16) and query.dtype == key.dtype == value.dtype
        query, key, value = (x.asnumpy().transpose(TO_HEADS_FIRST[layout]) for x in (query, key, value))
        batch, own_heads, length, size = query.shape
        assert 1 <= batch <= 2048 and 1 <= heads == own_heads <= 256 and 1 <= length <= 512 * 1024
        assert size % 16 == 0 and size <= 512
        assert key.shape == value.shape == (batch, heads, key.shape[2], size)
        assert np.isfinite(key).all()
        self.calls.append((layout, batch, heads, size))
        result = softmax_attention(query, key, value, scale).transpose(TO_HEADS_FIRST[layout])
        return Tensor(result.astype(np.float16))


@pytest.fixture
def eager(monkeypatch):
    """The substitute is NumPy, so the wrapper runs operator by operator; the CPU then lacks only this padding."""

    def pad(x, widths, value=0.0):
        pairs = [(0, 0)] * (x.ndim - len(widths) // 2) + list(zip(widths[-2::-2], widths[::-2], strict=True))
        return Tensor(np.pad(x.asnumpy(), pairs, constant_values=value))

    monkeypatch.setattr(ms.mint.nn.functional, "pad", pad)
    ms.set_context(mode=ms.PYNATIVE_MODE)
    yield
    ms.set_context(mode=ms.GRAPH_MODE)


@pytest.mark.parametrize(
    ("batch", "length", "keys", "heads", "size", "masked", "calls"),
    [
        (2, 5, 5, 3, 72, False, [("BSND", 2, 3, 80)]),
        (2, 5, 7, 3, 72, True, [("BSND", 2, 3, 80)]),
        (2, 5, 5, 1, 512, False, [("BSND", 2, 1, 512)]),
        (2, 5, 7, 2, 64, True, [("BSND", 2, 2, 80)]),
        (2048, 2, 2, 1, 16, False, [("BSND", 2048, 1, 16)]),
        (2049, 2, 3, 2, 8, True, [("BNSD", 17, 256, 16)]),
        (2, 3, 3, 300, 72, False, [("BNSD", 3, 256, 80)]),
        pytest.param(3, 2, 2, 180_000, 16, False, [("BNSD", 1055, 256, 16)] * 2, marks=pytest.mark.slow),
    ],
)
def test_equals_plain_attention_within_the_contract(eager, batch, length, keys, heads, size, masked, calls):
    rng = np.random.default_rng(0)
    query, key, value = (rng.standard_normal((batch, n, heads, size)).astype(np.float16) for n in (length, keys, keys))
    keep = None
    if masked:
        keep = rng.random((batch, keys)) < 0.5
        keep[:, 1] = True
        key[~keep] *= 20  # a discarded key must lose even with a far higher score
    operator = Substitute()
    mask = None if keep is None else Tensor(keep.astype(np.float32))
    result = FlashAttention(size, 0, operator=operator)(Tensor(query), Tensor(key), Tensor(value), mask).asnumpy()
    expected = softmax_attention(*(x.swapaxes(1, 2) for x in (query, key, value)), size**-0.5, keep).swapaxes(1, 2)
    np.testing.assert_allclose(result, expected, atol=3e-3)
    assert operator.calls == calls


def half(*shape, dtype=np.float16):
    return Tensor(np.zeros(shape, dtype))


GOOD = half(2, 3, 1, 16)


@pytest.mark.parametrize(
    ("query", "key", "value", "keep", "message"),
    [
        (*[half(2, 3, 1, 16, dtype=np.float32)] * 3, None, "fp16 or all in bf16"),
        (GOOD, GOOD, half(2, 3, 1, 16, dtype=np.float32), None, "fp16 or all in bf16"),
        (half(2, 3, 16), GOOD, GOOD, None, "shaped"),
        (GOOD, GOOD, half(2, 4, 1, 16), None, "keys and values of one shape"),
        (half(1, 3, 1, 16), GOOD, GOOD, None, "one batch"),
        (half(2, 3, 2, 16), GOOD, GOOD, None, "head count"),
        (*[half(2, 3, 1, 32)] * 3, None, "another head size"),
        (half(2, 512 * 1024 + 1, 1, 16), GOOD, GOOD, None, "at most 524288 tokens"),
        (GOOD, GOOD, GOOD, half(2, 4), "key mask"),
        (GOOD, GOOD, GOOD, half(2, 1, 1, 3), "key mask"),
    ],
)
def test_refuses_what_the_contract_forbids(eager, query, key, value, keep, message):
    with pytest.raises((TypeError, ValueError), match=message):
        FlashAttention(16, 0, operator=Substitute())(query, key, value, keep)


def test_the_contract_is_checked_while_a_graph_compiles():
    class Checked(nn.Cell):
        def construct(self, x):
            flash_attention.check_contract(x, x, x, None, 16)
            return x

    with pytest.raises(TypeError, match="bf16"):
        Checked()(half(2, 3, 1, 16, dtype=np.float32))


def test_refuses_heads_above_512_channels():
    with pytest.raises(ValueError, match="at most 512"):
        FlashAttention(528, 0)


@pytest.mark.parametrize(("precision", "fused", "message"), [("bf16", None, "fp32 only"), ("fp32", True, "Ascend")])
def test_the_cpu_refuses_kernels_that_it_lacks(precision, fused, message):
    with pytest.raises(UserError, match=message):
        kernels.select("denoiser", precision, fused)
