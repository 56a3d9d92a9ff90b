"""The Ascend path through the real compiler, at full width and small depth. The dry run computes no values."""

import json
from functools import partial
from pathlib import Path

import pytest

from mindone_opensora.backend import dryrun, standins
from mindone_opensora.commands.bench import WORKLOADS
from mindone_opensora.commands.dry_run import dry_run
from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.config.load import Layer, read_layers, resolve
from mindone_opensora.families.opensora.options import OpenSoraConfig, OpenSoraV11Config
from mindone_opensora.planning.card_model import CardModel, seconds_by_kind
from mindone_opensora.planning.setup import Setup
from mindone_opensora.training.objectives.objective import open_objective

pytestmark = [pytest.mark.slow, pytest.mark.skipif(bool(standins.obstacle()), reason=str(standins.obstacle()))]
CONFIGS = Path(__file__).parents[2] / "configs"


def shrunk(schema, path, **changes):
    sizes_only = {"pretrained_model_path": None, "vae_checkpoint": "random:full", "t5_model_name_or_path": "random:xxl"}
    return resolve(schema, [*read_layers(CONFIGS / path), Layer("test", {**sizes_only, "depth": 1, **changes})])


stage_2 = partial(shrunk, OpenSoraConfig, "opensora-v1-2/stage2.yaml")


def launches(report, name):
    return sum(count for kernel, count in report.kernels.items() if kernel.removesuffix("_packet") == name)


def test_720p_keeps_its_memory_and_kernel_count():
    """The old port takes 7.2 GiB and 2,703 kernels at this depth."""
    workload = WORKLOADS["720p"]
    report = dry_run(workload.config(depth=2), [workload.shape], trace=True)
    assert 4.8 < report.peak_gib < 5.1
    assert 800 < sum(report.kernels.values()) < 890 and report.bytes_moved.total() < 104 * 2**30
    assert not report.bytes_moved["ConstantPadND"] and report.bytes_moved["Transpose"] < 2**27
    assert sum(seconds_by_kind(report.launches, CardModel()).values()) == pytest.approx(0.303, rel=0.01)
    # Two attentions in each of four blocks; recomputation runs each forward pass twice.
    assert (launches(report, "FlashAttentionScore"), launches(report, "FlashAttentionScoreGrad")) == (16, 8)
    assert launches(report, "LayerNormExt") and launches(report, "RmsNorm") and not launches(report, "Softmax")
    assert any(kernel.startswith("GraphKernel") for kernel in report.kernels), "O1 fused nothing"
    activation = 54_000 * 1152 * 2
    assert report.bytes_moved["LayerNormExt"] == pytest.approx(2 * activation * launches(report, "LayerNormExt"), 0.01)


def test_buckets_train_with_dynamic_shapes_and_the_vae_as_plan_expects():
    config = stage_2(zero_stage=0, text_embed_folder="embeddings")
    shapes = [BatchShape(3, 17, 240, 426), BatchShape(37, 1, 706, 1306), BatchShape(1, 20, 554, 738)]
    report = dry_run(config, shapes, with_vae=True)
    assert launches(report, "FlashAttentionScoreGrad") == len(shapes) * 4
    memory = open_objective(config).memory(shapes)
    assert [memory.peak_gib(shape, Setup.of(config, 1)) for shape in shapes] == pytest.approx(report.peaks_gib, 0.1)


@pytest.mark.long
def test_a_lora_on_open_sora_1_1_trains_as_plan_expects():
    config = shrunk(OpenSoraV11Config, "opensora-v1-1/stage3.yaml", depth=2, lora_rank=16, cache_folder="cache")
    shapes = [BatchShape(3, 16, 480, 854), BatchShape(40, 1, 706, 1306)]
    report = dry_run(config, shapes)
    assert launches(report, "FlashAttentionScoreGrad") >= len(shapes) * 2 * 3
    memory = open_objective(config).memory(shapes)
    assert [memory.peak_gib(shape, Setup.of(config, 1)) for shape in shapes] == pytest.approx(report.peaks_gib, 0.1)


@pytest.mark.parametrize(("dtype", "dynamic"), [pytest.param("bf16", True, marks=pytest.mark.long), ("fp16", False)])
def test_the_sampler_and_decoder_run(dtype, dynamic):
    shapes = [BatchShape(1, 17, 240, 426), BatchShape(2, 1, 480, 854)][: 1 + dynamic]
    config = stage_2(dtype=dtype, dynamic_shapes=dynamic, t5_model_name_or_path="random:tiny")
    report = dry_run(config, shapes, with_vae=dynamic, sampling={})
    assert launches(report, "FlashAttentionScore") >= 4 * len(shapes)
    assert not launches(report, "FlashAttentionScoreGrad")
    assert bool(launches(report, "UpsampleNearest2D")) == dynamic


KEEPING_SOME = """
import json, sys

from mindone_opensora.commands import dry_run
from mindone_opensora.planning.setup import Kept

dry_run._simulate(json.loads(sys.argv[1]) | {"kept": Kept(attention=0.5, whole=0.25)})
"""


def test_blocks_that_keep_different_things_share_no_graph():
    config = WORKLOADS["720p"].config(depth=2, hidden_size=144, num_heads=2).model_dump(mode="json")
    request = {"config": config, "shapes": [[1, 17, 64, 64]], "ranks": 1, "with_vae": False, "sampling": None}
    with dryrun.simulated_process(["-c", KEEPING_SOME, json.dumps(request)], 1) as folder:
        # Of eight attentions, the whole block's two and one of the two spatial ones run only once.
        assert dryrun.launched_kernels(folder)["FlashAttentionScore"] == 2 * 8 - 3


WHAT_ELSE_RUNS_ON_A_CARD = """
import os

from mindone_opensora.backend import device, fast_kernels, kernels
from mindone_opensora.config.encoders import TextConfig
from mindone_opensora.config.schema import RuntimeConfig
from mindone_opensora.commands import rates
from mindone_opensora.commands import doctor
from mindone_opensora.parallel.topology import ALONE
from mindone_opensora.encoders.text import TextEncoder

device.start(RuntimeConfig(device_target="Ascend"), simulated=True)
fast_kernels.use(True)
for dtype in ("fp32", "bf16"):
    encoder = TextEncoder(TextConfig(t5_model_name_or_path="random:tiny", t5_dtype=dtype), 8)
    assert [rows.shape for rows in encoder.embed(["a b", "c"])] == [(3, 64), (2, 64)]
del os.environ["LD_LIBRARY_PATH"]  # the expected values come from a real CPU process
for name, check in doctor.checks(kernels.select("denoiser"), ALONE):
    assert not check().passed, f"{name} passed although nothing was computed"
rates.card_constants()
"""


@pytest.mark.long
def test_t5_and_the_doctors_checks_compile_and_no_check_passes_without_values():
    with dryrun.simulated_process(["-c", WHAT_ELSE_RUNS_ON_A_CARD], 1) as folder:
        assert dryrun.launched_kernels(folder)["FlashAttentionScoreGrad"] >= 6
