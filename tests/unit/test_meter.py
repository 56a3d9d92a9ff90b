"""The figures of an update."""

from datetime import datetime
from types import SimpleNamespace

import numpy as np
import pytest

from mindone_opensora.backend import device
from mindone_opensora.backend.peak_rate import described_flops
from mindone_opensora.base import stopwatch
from mindone_opensora.base.stopwatch import spent_on
from mindone_opensora.config.benchmarks import sizes_only
from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.parallel.topology import Group, Topology
from mindone_opensora.training.meter import Meter, Reading, slowest, work_of
from mindone_opensora.training.metrics import FILE, read_metrics
from mindone_opensora.training.objectives.objective import Objective, open_objective
from tests.plain_runs import train_plainly


def test_time_goes_to_the_innermost_use_but_a_wait_keeps_its_graphs(monkeypatch):
    clock = SimpleNamespace(perf_counter=lambda: clock.now, now=0)
    monkeypatch.setattr(stopwatch, "time", clock)
    monkeypatch.setattr(stopwatch, "_account", stopwatch._Account())
    clock.now += 1
    with spent_on("graph"):
        clock.now += 2
    with spent_on("waiting"):
        with spent_on("graph"):
            clock.now += 4
        with spent_on("work"):
            clock.now += 8
        clock.now += 16
    assert list(map(stopwatch.seconds, ("work", "graph", "waiting"))) == [9, 2, 20]


@pytest.mark.parametrize(
    ("own", "passes", "sharing", "expected"),
    [
        ([1, 1, 1, 1], [5, 5, 8, 5], 1, (2, 3)),
        ([1, 4, 1, 1], [8, 5, 8, 8], 4, (1, 3)),
        ([1, 1, 1, 1.5], [5, 5, 8.5, 8], 2, (3, 3.5)),
        ([1], [5], 1, (0, 0)),
    ],
    ids=["a slow card", "the others wait in their pass", "a slow group", "alone"],
)
def test_the_slowest_rank(own, passes, sharing, expected):
    assert slowest(np.array(own), np.array(passes), sharing) == expected


def test_a_shared_sample_counts_once_and_the_rates_are_those_of_a_card():
    meter = Meter(None, Topology(Group("", 4, 0), Group("", 2, 0)), 0, peak_flops=100e12)
    readings = [Reading(tokens, 1e11 * tokens, gib * 2**30, 0, 1) for tokens in (1000, 3000) for gib in (3, 7)]
    figures = meter.figures(np.array(readings), seconds=2)
    assert [figures[key] for key in ("tokens_per_s", "tflops", "utilisation", "peak_gib")] == [2000, 50, 0.5, 7]


@pytest.mark.parametrize(("grid", "delay"), [(None, 0.5), ((Group("", 2, 0), Group("", 2, 0)), 3.5)])
def test_a_slow_pass_shows_between_the_groups_of_zero_but_not_within_one(grid, delay):
    meter = Meter(None, Topology(Group("", 4, 0, grid)), 3, peak_flops=None)
    readings = [Reading(0, 0, 0, own, passes) for own, passes in ((1, 5), (1, 5), (1.5, 8), (1, 8))]
    figures = meter.figures(np.array(readings), seconds=10)
    assert (figures["slowest_rank"], figures["slowest_delay_s"]) == (2, delay)


def test_a_line_has_the_peak_of_all_updates_since_the_line_before(tmp_path, monkeypatch):
    peaks = iter([1, 9, 1, 2, 1, 3])
    monkeypatch.setattr(device, "recent_peak", lambda: next(peaks) * 2**30)
    began = datetime.now().astimezone().replace(microsecond=0)
    train_plainly(tmp_path / "run", log_interval=3)
    lines = read_metrics(tmp_path / "run" / FILE)
    assert [line["peak_gib"] for line in lines] == [9, 3]
    assert began <= datetime.fromisoformat(lines[0]["time"]) <= datetime.now().astimezone()
    assert [lines[0][key] for key in ("tokens_per_s", "utilisation", "ranks", "slowest_rank")] == [None, None, 1, 0]


def work(config, shape, **settings):
    objective = open_objective(sizes_only(config, **settings))
    return work_of(objective, Objective.blank_batch(objective, shape, False), {}), objective.model


def test_a_denoisers_tokens_are_its_patches_and_a_lora_needs_no_gradient_of_frozen_weights():
    shape = BatchShape(2, 9, 32, 48)
    (tokens, flops), model = work(
        "wan/2.1-t2v-1.3b-lora", shape, model_path=None, preset="2.1-t2v-1.3b", lora_rank=None
    )
    assert tokens == 2 * 3 * 2 * 3 and flops == pytest.approx(model.flops(shape, 512))
    (_, of_a_lora), _ = work("wan/2.1-t2v-1.3b-lora", shape, model_path=None, preset="2.1-t2v-1.3b")
    attention = 30 * 4 * tokens * 1536 * (tokens / 2 + 512)
    assert of_a_lora == pytest.approx(2 / 3 * flops + attention)


def test_a_cards_peak_comes_from_canns_description_of_its_chip(tmp_path):
    (folder := tmp_path / "aarch64-linux/data/platform_config").mkdir(parents=True)
    cube = "[AICoreSpec]\ncube_freq=1800\ncube_m_size=16\ncube_n_size=16\ncube_k_size=16\n"
    (folder / "Ascend910B3.ini").write_text(f"[SoCInfo]\nai_core_cnt=20\nvector_core_cnt=40\n\n{cube}")
    (folder / "Ascend910B4.ini").write_text(cube)
    assert described_flops(tmp_path, "Ascend910B3") == pytest.approx(294.9e12, rel=1e-3)
    assert described_flops(tmp_path, "Ascend910B4") is None and described_flops(tmp_path, "Ascend910B") is None
