"""Small models and damaged files for the tests of the weight readers."""

import json
import random
import tracemalloc
from contextlib import contextmanager
from functools import partial

import numpy as np

from mindone_opensora.base.tensorfile import write_tensors
from mindone_opensora.weights.store import LazyTensor, as_weights
from tests.reference_cases import BUNDLED, weight_formula

CHECKPOINTS = BUNDLED / "checkpoints"


def manifest(name):
    return {key: tuple(shape) for key, shape in json.loads((BUNDLED / f"manifests/{name}.json").read_text()).items()}


def case_config(name):
    return json.loads((BUNDLED / f"{name}.json").read_text())["config"]


def formula_tensors(shapes):
    """Lazy, so that full-size models cost nothing."""
    make = weight_formula().make_weight
    return {name: LazyTensor(shape, np.dtype("float32"), partial(make, name, shape)) for name, shape in shapes.items()}


def formula_weights(shapes, config=None):
    return as_weights("sample", formula_tensors(shapes), config=config or {})


def formula_arrays(shapes):
    return arrays_of(formula_weights(shapes))


def arrays_of(weights):
    return {name: weights.read(name) for name in weights.shapes}


def lazy(arrays):
    return {name: LazyTensor(array.shape, array.dtype, array.copy) for name, array in arrays.items()}


def save(path, arrays, config=None):
    write_tensors(path, {name: (array.shape, array.dtype) for name, array in arrays.items()}, arrays.__getitem__)
    if config is not None:
        path.with_name("config.json").write_text(json.dumps(config))
    return path


def assert_same(actual, expected):
    """Names, types, shapes and bytes."""
    assert sorted(actual) == sorted(expected)
    for name, array in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (array.dtype, array.shape), name
        assert actual[name].tobytes() == array.tobytes(), name


def without(shapes, *prefixes):
    return {name: shape for name, shape in shapes.items() if not name.startswith(prefixes)}


def spatial_vae_shapes():
    prefix = "spatial_vae.module."
    return {n.removeprefix(prefix): s for n, s in manifest("vae_pipeline_tiny").items() if n.startswith(prefix)}


def t5_shapes(layers=2, width=8, heads=2, head_size=3, inner=12, vocabulary=20):
    shapes = {"shared.weight": (vocabulary, width)}
    for index in range(layers):
        attention, dense = f"encoder.block.{index}.layer.0.", f"encoder.block.{index}.layer.1."
        shapes |= {f"{attention}SelfAttention.{part}.weight": (heads * head_size, width) for part in "qkv"}
        shapes |= {f"{dense}DenseReluDense.wi_{part}.weight": (inner, width) for part in "01"}
        shapes |= {f"{layer}layer_norm.weight": (width,) for layer in (attention, dense)}
        shapes[f"{attention}SelfAttention.o.weight"] = (width, heads * head_size)
        shapes[f"{dense}DenseReluDense.wo.weight"] = (width, inner)
    shapes["encoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight"] = (32, heads)
    return shapes | {"encoder.final_layer_norm.weight": (width,)}


def pixart_shapes(stdit3):
    """The image model that has the spatial half of this STDiT3."""
    kept = without(stdit3, "temporal_blocks.", "fps_embedder.", "rope.")
    shapes = {n.replace("spatial_blocks", "blocks"): s for n, s in kept.items() if "_norm." not in n}
    width, channels, _, rows, columns = shapes["x_embedder.proj.weight"]
    return shapes | {"x_embedder.proj.weight": (width, channels, rows, columns), "pos_embed": (1, 4, width)}


def stdit2_shapes(stdit3):
    """STDiT2 at the size of this STDiT3."""
    width = stdit3["x_embedder.proj.bias"][0]
    shapes = {"t_block_temp.1.weight": (3 * width, width), "t_block_temp.1.bias": (3 * width,)}
    for name, shape in stdit3.items():
        block = name.replace("temporal_blocks", "blocks")
        if not name.startswith("temporal_blocks."):
            shapes[name.replace("spatial_blocks", "blocks")] = shape
        elif ".attn." in name:
            shapes[block.replace(".attn.", ".attn_temp.")] = shape
        elif name.endswith("scale_shift_table"):
            shapes[f"{block}_temporal"] = (3, width)
        if name.startswith("fps_embedder."):
            third = tuple(size // 3 if size == width else size for size in shape)
            shapes |= {
                name.replace("fps", "fl"): shape,
                name.replace("fps", "ar"): third,
                name.replace("fps", "csize"): third,
            }
    return shapes


def mutations(data, count, seed, pieces=(b"\xff" * 4, b"\x00" * 4, b"\xff\xff\xff\x7f")):
    """Copies with a few bytes changed, inserted, removed, repeated or cut off."""
    rng = random.Random(seed)
    for _ in range(count):
        mutant = bytearray(data)
        for _ in range(rng.choice((1, 1, 2, 4))):
            at, length = rng.randrange(len(mutant) + 1), rng.choice((1, 1, 2, 8, 40))
            piece = rng.choice(pieces)
            start, stop, new = rng.choice(
                [
                    *[(at, at + 1, rng.randbytes(1))] * 4,
                    (at, at + len(piece), piece),
                    (at, at, piece),
                    (at, at + length, b""),
                    (at, at, mutant[at : at + length]),
                    (at, len(mutant), b""),
                ]
            )
            mutant[start:stop] = new
        yield bytes(mutant)


@contextmanager
def memory_below(limit):
    """NumPy reports its arrays to tracemalloc, touched or not."""
    tracemalloc.start()
    try:
        yield
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < limit, f"{peak} bytes were allocated at once"
