"""The card's kernels by themselves: what they refuse, and the ones that PyTorch does not compute in one call."""

import pytest

torch = pytest.importorskip("torch")

from virtual_card import kernels  # noqa: E402, F401
from virtual_card.contract import KERNELS, Refusal  # noqa: E402
from virtual_card.kernels.products import KEEP_TYPE, USE_HF32  # noqa: E402

BF16, UNLIMITED = torch.bfloat16, 2**31 - 1


def drawn(*shape, dtype=BF16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def attend(query, key, value=None, mask=None, heads=None, layout="BSND", band=None):
    heads = heads or query.shape[layout.index("N")]
    shape = (query.shape[layout.index("B")], heads, query.shape[layout.index("S")], 8)
    largest, total, out = torch.empty(shape), torch.empty(shape), torch.empty_like(query)
    settings = (0.25, 1.0, *(band or (UNLIMITED, UNLIMITED)), heads, layout, 0, 4 if band else 0)
    tensors = (query, key, key if value is None else value)
    KERNELS["aclnnFlashAttentionScore"](*tensors, None, None, None, mask, None, *settings, largest, total, None, out)
    return out, largest, total, settings


LAYOUTS = {
    "BNSD": lambda x: x,
    "BSND": lambda x: x.transpose(1, 2),
    "BSH": lambda x: x.transpose(1, 2).flatten(2),
    "SBH": lambda x: x.permute(2, 0, 1, 3).flatten(2),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_attention_and_its_gradients_are_pytorchs_with_a_mask_and_shared_keys(layout):
    inputs = [drawn(2, 4, 5, 16), drawn(2, 2, 7, 16), drawn(2, 2, 7, 16).flip(2)]
    slope, discarded = drawn(2, 4, 5, 16).flip(0), drawn(2, 1, 5, 7) > 0.8
    exact = [tensor.float().requires_grad_() for tensor in inputs]
    result = torch.nn.functional.scaled_dot_product_attention(*exact, ~discarded, scale=0.25, enable_gqa=True)
    expected = [result, *torch.autograd.grad(result, exact, slope.float())]

    *inputs, slope = (LAYOUTS[layout](tensor).contiguous() for tensor in (*inputs, slope))
    out, largest, total, settings = attend(*inputs, discarded, 4, layout)
    gradients = [torch.empty_like(tensor) for tensor in inputs]
    saved = (discarded, largest, total, None, out, None)
    KERNELS["aclnnFlashAttentionScoreGrad"](*inputs, slope, None, None, None, *saved, *settings, *gradients, None)
    for actual, wanted in zip([out, *gradients], expected, strict=True):
        assert (actual - LAYOUTS[layout](wanted)).abs().max() < 0.015 * wanted.abs().max()


FINE = drawn(2, 5, 4, 16)


def test_a_band_without_its_triangle_is_dense_attention_and_no_error():
    triangle, outside = torch.ones(2048, 2048).triu(1).bool(), ~torch.ones(5, 5).triu(-2).tril(1).bool()
    assert torch.equal(attend(FINE, FINE, mask=triangle, band=(2, 1))[0], attend(FINE, FINE, mask=outside)[0])
    assert torch.equal(attend(FINE, FINE, band=(2, 1))[0], attend(FINE, FINE)[0])
    with pytest.raises(Refusal, match="upper triangle"):
        attend(FINE, FINE, mask=outside, band=(2, 1))


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"query": FINE.float(), "key": FINE.float()}, "query is torch.float32"),
        ({"key": FINE.half()}, "types must be equal"),
        ({"query": drawn(2, 5, 4, 72), "key": drawn(2, 5, 4, 72)}, "not a multiple of 16"),
        ({"query": drawn(1, 2, 1, 528), "key": drawn(1, 2, 1, 528)}, "512 at most"),
        ({"query": drawn(1, 2, 257, 16), "key": drawn(1, 2, 257, 16)}, "1 to 256 heads"),
        ({"query": drawn(2049, 1, 1, 16), "key": drawn(2049, 1, 1, 16)}, "batch may be 1 to 2048"),
        ({"key": FINE[:1]}, "differ in batch"),
        ({"key": FINE[:, :, :3]}, "must divide"),
        ({"key": FINE[:, :0]}, "lengths may be"),
        ({"value": FINE[:, :3]}, "value has the shape"),
        ({"heads": 2}, "headNum is 2"),
        ({"layout": "BSH", "heads": 4}, "3 axes"),
        ({"mask": torch.zeros(2, 1, 1, 5, dtype=torch.bool)}, "the mask has the shape"),
        ({"mask": torch.zeros(5, 5)}, "mask is torch.float32"),
    ],
)
def test_attention_refuses(arguments, reason, monkeypatch):
    for name, limit in (("MAX_BATCH", 2048), ("HEAD_SIZE_STEP", 16)):  # as with --narrow_attention
        monkeypatch.setattr(f"virtual_card.kernels.attention.{name}", limit)
    with pytest.raises(Refusal, match=reason):
        attend(**{"query": FINE, "key": FINE, **arguments})


X = drawn(2, 4, 3, 3)


@pytest.mark.parametrize(
    ("name", "arguments", "reason"),
    [
        ("aclnnAdd", (X, X, 1, X.int()), "cannot be stored"),
        ("aclnnAdd", (X[:1], X[:1], 1, X.clone()), "the output has the shape"),
        ("aclnnMul", (X.reshape(*[1] * 8, -1), X, X.clone()), "more than 8 axes"),
        ("aclnnSilu", (X.int(), X.int()), "not supported"),
        ("aclnnMm", (X, X, X.clone(), KEEP_TYPE), "2 to 2 axes"),
        ("aclnnRepeat", (X, [1, 2, 2, 2, 2], X.clone()), "at most 3 others"),
        ("aclnnRmsNorm", (X, drawn(4), 1e-6, X.clone(), X.float()), "must end the input's"),
        ("aclnnRmsNorm", (X, drawn(3), 1e-6, X.clone(), X[..., :1]), "rstd_out is torch.bfloat16"),
        ("aclnnGroupNorm", (X, drawn(4).float(), None, 2, 4, 9, 2, 1e-5, X, X, X), "types must be equal"),
        ("aclnnConvolution", (X, X, None, [64, 1], [0, 0], [1, 1], False, [0, 0], 1, X, KEEP_TYPE), "strides run"),
        ("aclnnCat", (None, 0, X), "tensors is missing"),
    ],
)
def test_other_kernels_refuse(name, arguments, reason):
    with pytest.raises(Refusal, match=reason):
        KERNELS[name](*arguments)


@pytest.mark.parametrize(("math_type", "expected"), [(KEEP_TYPE, 1 + 2**-11 + 2**-14), (USE_HF32, 1 + 2**-11)])
def test_a_product_rounds_fp32_only_where_it_is_allowed_to(math_type, expected):
    out = torch.empty(1, 1)
    KERNELS["aclnnMm"](torch.tensor([[1 + 2**-11 + 2**-14]]), torch.ones(1, 1), out, math_type)
    assert out.item() == expected


def test_a_strided_slice_reads_every_mask():
    x, bounds = torch.arange(24).reshape(2, 3, 4), ([1, 0, 0, 2], [2, 0, 0, 0], [1, 1, 1, -1])
    masks = {"shrink_axis_mask": 1, "new_axis_mask": 2, "ellipsis_mask": 4, "end_mask": 8, "begin_mask": 0}
    assert KERNELS["StridedSlice"](x, *map(torch.tensor, bounds), **masks).tolist() == (
        x.numpy()[1, None, ..., 2::-1].tolist()
    )
