"""What zero_group_size is checked for, and when `plan` names it."""

import json

import pytest

from mindone_opensora.base.errors import UserError
from mindone_opensora.config.schema import ShardingConfig
from mindone_opensora.parallel.topology import join, zero_group_size
from mindone_opensora.planning.card_model import CardModel
from mindone_opensora.planning.setup import Setup

FULL = "wan/2.1-t2v-14b-full --image_size 480 832 --num_frames 17 --cache_folder cache"


@pytest.fixture
def plan(script, monkeypatch):
    monkeypatch.setattr("mindone_opensora.commands.plan.downloads_of", lambda _: [])
    return lambda flags, **options: script("plan", f"-c {FULL} {flags}", **options)


def planned(plan, flags):
    return json.loads(plan(f"--json {flags}").out)


def test_a_size_that_does_not_divide_the_ranks_is_refused_before_they_join(monkeypatch):
    launch = {"MS_ROLE": "MS_WORKER", "MS_WORKER_NUM": "4", "MS_SCHED_HOST": "127.0.0.1", "MS_SCHED_PORT": "8118"}
    for name, value in launch.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("mindone_opensora.parallel.topology.connect", None)
    for size in (3, 8):
        with pytest.raises(UserError, match=f"zero_group_size is {size}, which does not divide the job's 4"):
            join(ShardingConfig(zero_stage=3, zero_group_size=size))


@pytest.mark.parametrize(("stage", "size", "formed"), [(3, 4, 4), (2, 4, 4), (3, 8, None), (1, 4, None), (1, 3, None)])
def test_groups_are_formed_only_where_they_change_something(stage, size, formed):
    assert zero_group_size(ShardingConfig(zero_stage=stage, zero_group_size=size), 8) == formed


def test_the_optimizer_stays_split_among_all_cards():
    setup = Setup(64, 3, True, 1, False, zero_group_size=8)
    assert [setup.parts_from(stage) for stage in (1, 2, 3)] == [64, 8, 8] and setup.copies == 8


def test_copies_on_different_nodes_use_the_network_alone():
    card = CardModel(link_bytes=10, network_bytes=2, collective_seconds=0)
    assert card.collective(80, 4, apart=8) == pytest.approx(80 * 3 / 4 / 2)
    assert card.collective(80, 2, apart=4) == pytest.approx(80 / 2 / 10)


def test_plan_names_groups_of_a_node_and_they_do_what_it_says(plan):
    whole, grouped = (planned(plan, f"--cards 64 {flag}") for flag in ("", "--zero_group_size 8"))
    advice, (before,), (after,) = whole["zero_groups"], whole["buckets"], grouped["buckets"]
    assert advice["zero_group_size"] == whole["cheapest"]["zero_group_size"] == 8 and "zero_groups" not in grouped
    assert advice["estimated_seconds"] == after["estimated_seconds"] < before["estimated_seconds"]
    assert advice["peak_gib"] == after["peak_gib"] > before["peak_gib"]
    printed = plan("--cards 64").out
    assert "With --zero_group_size 8," in printed and "--offload_optimizer False --zero_group_size 8\n" in printed


def test_plan_takes_groups_of_more_nodes_if_one_lacks_the_memory(plan):
    flags = "--cards 64 --gradient_accumulation_steps 4 --max_device_memory 22GB"
    assert planned(plan, flags)["zero_groups"]["zero_group_size"] == 16
    small = planned(plan, f"{flags} --zero_group_size 8")
    assert not small["fits"] and small["zero_groups"]["zero_group_size"] == 16


@pytest.mark.parametrize("flags", ["--cards 8", "--cards 64 --zero_stage 2 --max_device_memory 200GB"])
def test_plan_names_no_groups_where_they_spare_nothing(plan, flags):
    report = planned(plan, flags)
    assert report["fits"] and "zero_groups" not in report and "zero_group_size" not in report["cheapest"]


def test_the_cheapest_settings_undo_groups_that_they_do_not_need(plan):
    assert planned(plan, "--cards 8 --zero_group_size 2")["cheapest"]["zero_group_size"] is None
    assert planned(plan, "--cards 8 --zero_group_size None")["fits"]
    assert "does not divide the job's 24" in plan("--cards 24 --zero_group_size 16", status=2).err
