"""The batcher: equal steps, no sample lost or doubled, and the same plan everywhere."""

import itertools
import json
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mindone_opensora import UserError
from mindone_opensora.base.registry import FAMILIES
from mindone_opensora.cli.legacy.tables.common import BUCKET_RULES
from mindone_opensora.config.data import DataConfig
from mindone_opensora.data.batching import Batcher, Cursor
from mindone_opensora.data.costs import DIVIDED_ATTENTION
from tests.made_clips import dataset_of_sizes
from tests.reference_cases import BUNDLED

STAGES = json.loads((BUNDLED / "data/training_presets_v1_2.json").read_text())["stages"]
SMALL = {"64": {1: (0.5, 3), 17: ((0.5, 0.5), 2), 5: (0.5, 1)}, "32": {1: (1.0, 4), 5: (1.0, 3), 17: (1.0, 2)}}
SIZES = st.lists(
    st.tuples(st.sampled_from([1, 3, 5, 17, 40]), st.sampled_from([32, 64, 90]), st.sampled_from([32, 64])),
    min_size=1,
    max_size=60,
)
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)


def planner_for(sizes, group=1, seed=0, **options):
    options = options or {"bucket_config": SMALL, "short_clips": "repeat_last"}
    return Batcher(dataset_of_sizes(sizes), DataConfig(**options), seed, group)


def rest_of_epoch(batcher, cursor):
    return list(itertools.takewhile(lambda u: u.micro_batches[0].epoch == cursor.epoch, batcher.updates(cursor)))


def clips_of(updates):
    return Counter(clip for update in updates for micro in update.micro_batches for clip in micro.clips)


@seeded
@given(SIZES, st.integers(1, 9), st.integers(0, 99), st.integers(0, 3))
def test_every_sample_is_seen_once_and_every_rank_has_the_same_steps(sizes, group, seed, epoch):
    batcher = planner_for(sizes, group, seed)
    updates = rest_of_epoch(batcher, Cursor(epoch))
    assert updates == rest_of_epoch(planner_for(sizes, group, seed), Cursor(epoch))
    assert len(updates) == batcher.updates_in_epoch(epoch) > 0
    assert updates[-1].next == Cursor(epoch + 1)
    assert {len(update.micro_batches) for update in updates} == {group}
    micros = [micro for update in updates for micro in update.micro_batches]
    assert [micro.index for micro in micros] == list(range(len(micros)))
    for micro in micros:
        for clip in micro.clips:
            assert any(b.shape == micro.bucket and b.batch_size >= len(micro.clips) for b in batcher.items.odds(clip))
    seen = clips_of(updates)
    assert set(seen) == set(range(len(sizes)))
    assert seen.total() - len(sizes) == batcher.summary(epoch)["repeated"] < group
    assert seen.total() == len(sizes) or all(len(micro.clips) == 1 for micro in micros)


@seeded
@given(SIZES, st.integers(1, 5), st.integers(0, 30))
def test_a_stored_cursor_continues_the_same_run(sizes, group, done):
    updates = list(itertools.islice(planner_for(sizes, group).updates(Cursor()), done + 6))
    cursor = Cursor(*json.loads(json.dumps(updates[done].next)))
    assert list(itertools.islice(planner_for(sizes, group).updates(cursor), 5)) == updates[done + 1 :]


@seeded
@given(SIZES, st.lists(st.integers(1, 6), min_size=2, max_size=4))
def test_changing_the_rank_count_midway_loses_nothing(sizes, groups):
    cursor, updates = Cursor(), []
    for group in itertools.cycle(groups):
        updates.append(next(planner_for(sizes, group).updates(cursor)))
        assert len(updates[-1].micro_batches) == group
        cursor = updates[-1].next
        if cursor.epoch:
            break
    places = [micro.index for update in updates for micro in update.micro_batches]
    assert len(set(places)) == len(places)
    assert set(clips_of(updates)) == set(range(len(sizes)))
    assert clips_of(updates).total() - len(sizes) < groups[0] + group - 1


def test_a_cursor_beyond_a_shrunken_table_starts_the_next_epoch():
    update = next(planner_for([(5, 32, 32)] * 4).updates(Cursor(2, 100, 1)))
    assert update.micro_batches[0][:2] == (3, 0)


def test_a_small_set_trains_on_partly_filled_batches():
    sizes, stage = [(120, 240, 320)] * 16, STAGES["stage1"]["bucket_config"]
    assert clips_of(rest_of_epoch(planner_for(sizes, bucket_config=stage), Cursor())) == Counter(range(16))
    with pytest.raises(UserError, match=r"16 in no full batch .*drop_remainder"):
        planner_for(sizes[:2] * 8, bucket_config={"144p": stage["144p"]}, drop_remainder=True)


@pytest.mark.parametrize(("drop_remainder", "samples", "repeated"), [(True, 150, 50), (False, 160, 0)])
def test_three_batches_for_four_ranks(drop_remainder, samples, repeated):
    options = {"image_size": (32, 32), "batch_size": 50 if drop_remainder else 60, "drop_remainder": drop_remainder}
    batcher = planner_for([(51, 32, 32)] * 160, 4, **options)
    (update,) = rest_of_epoch(batcher, Cursor())
    assert (len(update.micro_batches), len(clips_of([update]))) == (4, samples)
    assert f"{samples} samples in 1 updates of 4 batches; {repeated} repeated" in batcher.describe()


def test_drop_remainder_keeps_batches_full_and_drops_other_clips_each_epoch():
    batcher = planner_for([(51, 32, 32)] * 10, image_size=(32, 32), batch_size=4, drop_remainder=True)
    updates = list(itertools.islice(batcher.updates(Cursor()), 20))
    assert {len(update.micro_batches[0].clips) for update in updates} == {4}
    assert set(clips_of(updates)) == set(range(10))


@pytest.mark.parametrize(
    ("size", "reason"), [((51, 20, 20), "smaller than"), ((4, 64, 64), "shorter than"), ((9, 32, 32), "one-frame")]
)
def test_an_empty_plan_says_why(size, reason):
    with pytest.raises(UserError, match=f"nothing to train on.* 3 [a-z ]*{reason}"):
        planner_for([size] * 3, bucket_config={"64": {5: (1.0, 1)}, "32": {1: (1.0, 1)}}, **BUCKET_RULES)


def test_an_unlucky_draw_does_not_empty_an_epoch():
    batcher = planner_for([(5, 32, 32)], bucket_config={"32": {5: (0.3, 1)}})
    assert [batcher.updates_in_epoch(epoch) for epoch in range(30)] == [1] * 30


def test_short_clips_are_padded_to_the_shortest_bucket_only():
    config = {"64": {17: (1.0, 1)}, "32": {5: (1.0, 1), 9: (1.0, 1)}}
    batcher = planner_for([(3, 64, 64), (1, 32, 32), (12, 64, 64)], bucket_config=config, short_clips="repeat_last")
    shapes = [[bucket.shape for bucket in batcher.items.odds(clip)] for clip in range(3)]
    assert shapes == [[(5, 32, 32)], [(5, 32, 32)], [(9, 32, 32)]]


def test_a_fixed_bucket_takes_clips_of_any_size():
    batcher = planner_for([(1, 8, 8), (90, 1080, 1920)], image_size=(40, 24), num_frames=1, batch_size=2)
    (micro,) = next(batcher.updates(Cursor())).micro_batches
    assert (micro.bucket, sorted(micro.clips)) == ((1, 40, 24), [0, 1])


def test_updates_have_like_costs_yet_stay_shuffled_and_mixed():
    rng = np.random.default_rng(0)
    frames = np.where(rng.random(30_000) < 0.2, 1, rng.lognormal(np.log(180), 0.7, 30_000).astype(int) + 1)
    sides = np.array([(360, 640), (720, 1280), (1280, 720), (1080, 1920)])[rng.integers(4, size=30_000)]
    batcher = planner_for(np.column_stack([frames, sides]), 8, bucket_config=STAGES["stage2"]["bucket_config"])
    updates = rest_of_epoch(batcher, Cursor())
    costs = np.array(
        [[DIVIDED_ATTENTION.cost(m.bucket) * len(m.clips) for m in update.micro_batches] for update in updates]
    )
    assert 1 - costs.mean(axis=1).sum() / costs.max(axis=1).sum() < 0.02
    assert abs(np.corrcoef(np.arange(len(costs)), costs.mean(axis=1))[0, 1]) < 0.15
    assert np.mean([len({micro.bucket for micro in update.micro_batches}) > 1 for update in updates]) > 0.5
    assert updates[0].micro_batches[0].clips != rest_of_epoch(batcher, Cursor(1))[0].micro_batches[0].clips


@pytest.mark.parametrize(("family", "images"), [("opensora-v1-2", 5), ("opensora-v1-1", 17), ("opensora-vae", 17)])
def test_a_family_orders_batches_by_its_own_cost(family, images):
    """17 frames are 5 latent frames to Open-Sora 1.2 alone. So a batch of 10 images costs more there, else less."""
    config = DataConfig(bucket_config={"256": {1: (1.0, 10), 17: (1.0, 1)}})
    dataset = dataset_of_sizes([(1, 256, 256)] * 11 + [(17, 256, 256)] * 2)
    batcher = Batcher(dataset, config, 0, 2, FAMILIES[family].cost)
    pairs = {tuple(sorted(len(m.clips) for m in u.micro_batches)) for u in islice(batcher.updates(Cursor()), 2)}
    frames = {tuple(sorted(m.bucket[0] for m in u.micro_batches)) for u in islice(batcher.updates(Cursor()), 2)}
    assert pairs == {(1, 1), (1, 10)} and frames == ({(1, 17)} if images == 5 else {(1, 1), (17, 17)})


def test_full_attention_grows_with_the_square_of_a_long_clip():
    cost = FAMILIES["cogvideox"].cost.cost
    assert cost((161, 768, 1360)) / cost((81, 768, 1360)) > 3
