"""The estimate of time, on kernels whose cost can be worked out by hand, and what `plan` makes of it."""

import json

import pytest

from mindone_opensora.backend import dryrun
from mindone_opensora.backend.dryrun import Launch, Operand
from mindone_opensora.planning.card_model import CARDS, CardModel, launch_seconds, seconds_by_kind
from tests.unit.test_plan import planned

CARD = CardModel(1e12, 4, 1e12, 1e9, 1e-10, 1e-6, 1e8, 1e7, 1e-5)


def half(*shape):
    return Operand(shape, 2)


def launch(kernel, inputs, *outputs):
    return Launch(kernel, inputs, outputs, is_view=False)


ROWS, WEIGHT, WIDE, STATISTICS = half(4, 250, 200), half(800, 200), half(4, 250, 800), Operand((2, 4, 1000, 8), 4)
QUERY, KEY = half(2, 1000, 256), half(2, 300, 256)
ATTENTION = 2 * 4 * 1000 * 300 * (4 * 64 / 1e12 + 1e-10)


@pytest.mark.parametrize(
    ("kernel", "seconds"),
    [
        (launch("Dense", (ROWS, WEIGHT), WIDE), 2 * 1000 * 200 * 800 / 1e12),
        (launch("MatMul", (half(1000, 800), half(1000, 200)), WEIGHT), 2 * 1000 * 200 * 800 / 1e12),
        (launch("GraphKernel_Cast_BatchMatMul_Mul_split", (WIDE, ROWS, WEIGHT), WIDE), 2 * 1000 * 200 * 800 / 1e12),
        (launch("MatMul", (Operand((100, 100), 4),) * 2, Operand((100, 100), 4)), 4 * 2e6 / 1e12),
        (
            launch("GraphKernel_BatchMatMul_Cast_split", (ROWS, WEIGHT), Operand(WIDE.shape, 4)),
            2 * 1000 * 200 * 800 / 1e12,
        ),
        (
            launch("QuantBatchMatmul", (Operand((1000, 200), 1), Operand((800, 200), 1)), WIDE),
            3.2e-4 / CARD.int8_speedup,
        ),
        (launch("Conv2DExt", (half(1, 8, 50, 50), half(16, 8, 3, 3)), half(1, 16, 50, 50)), 2 * 2500 * 16 * 72 / 1e12),
        (launch("FlashAttentionScore", (QUERY, KEY, KEY), STATISTICS, STATISTICS, QUERY), ATTENTION),
        (launch("FlashAttentionScoreGrad", (QUERY, KEY, KEY, QUERY, STATISTICS), QUERY, KEY, KEY), 2.5 * ATTENTION),
        (launch("GraphKernel_Add_fusion", (ROWS, ROWS), ROWS), 3 * 400_000 / 1e9),
        (launch("Cast", (half(4),), half(4)), 1e-6),
        (Launch("Reshape", (WIDE,), (WIDE,), is_view=True), 0),
        (launch("AllGather", (half(1000),), half(8000)), 1e-5 + 16_000 / 8 / 1e8),
        (launch("AllReduce", (half(8000),), half(8000)), 1e-5 + 2 * 16_000 / 8 / 1e8),
    ],
)
def test_a_kernel_takes_the_longest_of_its_arithmetic_its_bytes_and_a_launch(kernel, seconds):
    assert launch_seconds(kernel, CARD, ranks=8) == pytest.approx(seconds)


def test_attention_costs_its_band_and_a_tile_only_if_it_has_the_mask():
    rows, statistics = half(1, 10_240, 1, 64), Operand((1, 1, 10_240, 8), 4)
    dense, banded = (
        launch_seconds(launch("FlashAttentionScore", (rows,) * 3 + mask, statistics, rows), CARD, band_share=0.3)
        for mask in ((), (Operand((2048, 2048), 1),))
    )
    assert dense == pytest.approx(CARD.attention(10_240**2, 64)) and banded == pytest.approx(0.4 * dense)


def test_in_an_a3_any_group_of_ranks_has_all_of_a_cards_links():
    card = CARDS["a3-752t"]._replace(collective_seconds=0)
    assert [card.collective(0.7 * 196e9, ranks) for ranks in (2, 16)] == pytest.approx([1 / 2, 15 / 16])


def test_plan_takes_a_newer_cards_memory_and_rates(script):
    usual, newer = (planned(script, "720x1280x51", f"--card {kind}") for kind in ("a2", "950-112GB"))
    assert (usual["cap_gib"], newer["cap_gib"]) == (55, 98) and "Atlas 350" in newer["time_caveat"]
    assert newer["buckets"][0]["estimated_seconds"] < 0.8 * usual["buckets"][0]["estimated_seconds"]
    assert "a3-560t" in script("plan", "-c opensora-v1-2/720x1280x51 --card 910", status=2).err


@pytest.mark.slow
def test_plan_names_the_offloading_that_a_14b_lora_needs_on_one_card(script):
    def report(flags):
        one = "--cards 1 --sequence_parallel_shards 1 --image_size 480 832 --num_frames 81"
        return json.loads(script("plan", f"--json -c wan/2.1-t2v-14b-lora {one} {flags}").out)

    large, small = (report(f"--max_device_memory {cap}GB")["cheapest"] for cap in (55, 27))
    assert (large["offload_parameters"], large["offload_activations"]) == (False, True)
    assert small["offload_parameters"] and small["offload_activations"] and not small["offload_optimizer"]
    flags = "--max_device_memory 27GB " + " ".join(f"--{name} {value}" for name, value in small.items())
    (exact,), (rounded,) = (report(f"{flags} --int8 {int8}")["buckets"] for int8 in (False, True))
    assert exact["fits"] and all(rounded[key] < exact[key] for key in ("estimated_link_seconds", "estimated_seconds"))


def test_a_collective_among_two_nodes_also_crosses_the_network():
    assert CARD.collective(8e8, 16) == pytest.approx(1e-5 + 1 + 5)


def test_only_a_reshape_in_place_is_free(tmp_path):
    line = "(%{}) = Default/{}-op0(%1, %9), task_info: 1\n    (BFloat16:[50, 4]) <- (BFloat16:[200], Int64:[2])\n"
    rows = [(1, "Reshape"), (2, "Reshape"), (3, "SplitWithSizeView"), (4, "GraphKernel_Mul_fusion")]
    (tmp_path / "tracker_graph.ir").write_text("".join(line.format(*row) for row in rows))
    launches = dryrun.traced_launches(tmp_path)
    assert [each.bytes_moved for each in launches] == [0, 816, 0, 816]
    assert seconds_by_kind(launches, CARD)["fused element-wise"] == 1e-6


def seconds(script, flags=""):
    return planned(script, "720x1280x51", f"--cache_folder cache {flags}")["buckets"][0]["estimated_seconds"]


@pytest.mark.slow
def test_plan_counts_encoders_accumulation_and_what_is_kept(script):
    cached = seconds(script)
    assert cached == pytest.approx(4.2, rel=0.1)  # the dry run's kernels give that
    assert seconds(script, "--gradient_accumulation_steps 2") == pytest.approx(2 * cached, rel=0.05)
    assert seconds(script, "--use_recompute auto") < 0.92 * seconds(script, "--use_recompute full")
    assert planned(script, "720x1280x51")["buckets"][0]["estimated_seconds"] > cached + 3


@pytest.mark.parametrize("cap", [22, 32, 55, 300])
def test_auto_fills_the_cap_and_never_passes_it(cap, script):
    report = planned(script, "720x1280x51", f"--cache_folder cache --use_recompute auto --max_device_memory {cap}GB")
    peak, budget = report["buckets"][0]["peak_gib"], report["budget_gib"]
    assert report["fits"] and (budget - 3 < peak or report["recomputation"] == "no block is recomputed")
    assert (report["recomputation"] == "no block is recomputed") == (cap == 300)


def test_true_keeps_attention_among_all_tokens_only_as_far_as_it_fits(script):
    def recomputation(flags):
        return json.loads(script("plan", f"--json -c cogvideox/5b-sft {flags}").out)["recomputation"]

    assert "attention's output in 100%" in recomputation("--use_recompute True")
    assert "attention" not in recomputation("--use_recompute full") + recomputation("--max_device_memory 10GB")


def test_plan_takes_the_constants_that_bench_measured(script, tmp_path):
    usual = CardModel()
    slower = {"product_flops": usual.product_flops / 2, "vector_bytes": usual.vector_bytes / 2}
    (tmp_path / "card.json").write_text(
        json.dumps({"card-constants": slower | {"score_seconds": 2 * usual.score_seconds}})
    )
    assert seconds(script, f"--card_constants {tmp_path / 'card.json'}") == pytest.approx(2 * seconds(script), rel=0.02)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("card-720p (Ascend): step_s 4", "not valid JSON"),
        ('{"card-720p": {}}', "no results of the workload card-constants"),
        ('{"card-constants": {"product_flops": 0}}', "product_flops is 0"),
        ('{"card-constants": {"product_flops": 1e14, "vector_bytes": "fast"}}', "vector_bytes is 'fast'"),
        ('{"card-constants": {"device": "virtual card"}}', "times mean nothing"),
    ],
)
def test_other_files_of_constants_are_refused(text, message, script, tmp_path):
    (tmp_path / "card.json").write_text(text)
    printed = script("plan", "-c opensora-v1-2/720x1280x51 --card_constants", tmp_path / "card.json", status=2).err
    assert message in printed and "card.json" in printed
