"""A cache stands in for its table and its footage."""

import itertools
import shutil

import numpy as np
import pytest

from mindone_opensora import UserError
from mindone_opensora.config.load import Layer, read_layers, resolve_training
from mindone_opensora.data.batching import Batcher, Cursor
from mindone_opensora.data.cache import Encoder
from mindone_opensora.data.cache.filling import fill_cache
from mindone_opensora.data.cache.tables import cache_of, training_set, with_recorded_table
from mindone_opensora.data.dataset import Dataset
from mindone_opensora.data.loader import Loader
from mindone_opensora.modeling.loading import describe_architecture
from mindone_opensora.training.objectives.denoising import Denoising
from tests.made_clips import numbered_frames, write_table, write_video
from tests.unit.test_data_cache import compress, embed
from tests.unit.test_loss_masks import save_mask

BUCKETS = {"32": {5: (0.5, 2), 9: (0.5, 1)}}
MESSY = """path,text,start,end,num_repeats,loss_weight,loss_mask
0.mp4,"一只猫, on a wall",0.1,0.7,2,,
1.mp4,"b, c, d",,,,0.5,mask.png
2.mp4,,,,,,
2.mp4,e,00:00:00:02,,0,,
2.mp4,f,,,,,
"""


class Site:
    """Footage in one folder, and a cache beside it."""

    def __init__(self, folder, recipe="wan/tiny-t2v"):
        self.footage, self.recipe, self.cache = folder / "footage", recipe, folder / "cache"
        self.footage.mkdir()
        self.table = write_table(self.footage, [20, 20, 20])

    def opened(self, **settings):
        usual = {"cache_folder": str(self.cache), "bucket_config": BUCKETS, "image_size": None, "max_lost_share": 0.5}
        layers = [*read_layers(self.recipe), Layer("Usual", usual), Layer("The test", settings)]
        config = with_recorded_table(resolve_training(layers))
        objective = Denoising(config)
        return objective, objective.with_companions(training_set(config), config.data), config

    def fill(self, **settings):
        objective, dataset, config = self.opened(**settings or {"csv_path": self.table})
        encoders = objective.model.text, objective.model.vae
        t5, vae = ({"architecture": describe_architecture(each.architecture)} for each in encoders)
        video = Encoder("vae", vae, compress, lambda media: {n: compress(v) for n, v in media.items() if n != "pixels"})
        fill_cache(dataset, config.data, cache_of(config), text=Encoder("t5", t5, embed), video=video)

    def run(self, **settings):
        """All that a run is given."""
        objective, dataset, config = self.opened(**settings)
        cache = cache_of(config)
        cache.check(dataset, config.data)
        updates = itertools.islice(Batcher(dataset, config.data, 0, 1).updates(Cursor()), 12)
        with Loader(dataset, config.data, 0, cache) as loader:
            batches = list(loader.load(update.micro_batches[0] for update in updates))
        digests = [dataset.digest, dataset.portable_digest, dataset.companion_digests, dataset.rejected]
        return [*digests, objective.loss_mask.is_used], list(map(vars, batches))

    def remove_footage(self):
        shutil.rmtree(self.footage)


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


def test_a_messy_table_gives_the_same_batches_without_itself_and_its_footage(site):
    (site.footage / "table.csv").write_text(MESSY)
    save_mask(site.footage / "mask.png")
    reading = {"csv_path": site.table, "trigger_word": "sks", "tag_shuffles": 2}
    site.fill(**reading)
    expected = site.run(**reading)
    assert expected[0][2] and expected[0][3] and any(batch["conditions"] for batch in expected[1])
    np.testing.assert_equal(site.run(), expected)
    site.remove_footage()
    for settings in ({}, reading, {"csv_path": site.table}):
        np.testing.assert_equal(site.run(**settings), expected)


def test_several_datasets_keep_their_own_options(site):
    (site.footage / "others").mkdir()
    others = write_table(site.footage / "others", [12, 1, 1, 12])
    (site.footage / "others/1.mp4").write_text("no clip")
    datasets = [{"path": site.table, "num_repeats": 2}, {"path": others, "image_size": [16, 16], "num_frames": 5}]
    site.fill(datasets=datasets, trigger_word="sks")
    expected = site.run(datasets=datasets, trigger_word="sks")
    site.remove_footage()
    np.testing.assert_equal(site.run(), expected)
    np.testing.assert_equal(site.run(datasets=datasets), expected)


def test_the_images_that_training_noises_are_stored_as_pixels(tmp_path):
    site, size = Site(tmp_path, "cogvideox/tiny-i2v"), {"bucket_config": None, "image_size": [32, 48], "num_frames": 9}
    site.recipe = "cogvideox/tiny-t2v"
    site.fill(csv_path=site.table, **size)
    site.recipe = "cogvideox/tiny-i2v"
    with pytest.raises(UserError, match="lacks the images"):
        site.run(**size)
    expected = site.run(csv_path=site.table, **size)
    with pytest.raises(UserError, match=r"pictures of '0\.mp4'"):
        site.run(**size)
    site.fill(csv_path=site.table, **size)
    site.remove_footage()
    assert expected[1][0]["conditions"]["start_image"].dtype == np.uint8
    np.testing.assert_equal(site.run(**size), expected)


def test_batch_sizes_may_change_and_what_needs_other_entries_is_named(site):
    site.fill()
    fewer = {"bucket_config": {"32": {9: (1.0, 3)}}}
    expected = site.run(csv_path=site.table, **fewer)
    for path in site.cache.glob("claims/*.json"):  # so that only the first job's record is left
        if '"5": [' not in path.read_text():
            path.unlink()
    site.remove_footage()
    np.testing.assert_equal(site.run(**fewer), expected)
    for name, value in {"bucket_config": {"32": {13: (1.0, 1)}}, "frame_stride": 2, "trigger_word": "sks"}.items():
        with pytest.raises(UserError, match=rf"was made with {name} .*, not .*where the footage is"):
            site.run(**{name: value})


def test_each_stage_finds_its_own_record_of_one_table(site):
    stages = [{"bucket_config": {"32": {frames: (1.0, 1)}}} for frames in (5, 9)]
    for stage in stages:
        site.fill(csv_path=site.table, **stage)
    site.remove_footage()
    assert [site.run(**stage)[1][0]["micro"].bucket[0] for stage in stages] == [5, 9]


def test_a_cache_with_several_tables_or_none_does_not_guess(site):
    with pytest.raises(UserError, match=r"records no table.*Pass --csv_path"):
        site.run()
    other = str(site.footage / "other.csv")
    (site.footage / "other.csv").write_text("path,text\n1.mp4,another\n")
    site.fill()
    site.fill(csv_path=other, trigger_word="a")
    with pytest.raises(UserError, match=r"several tables: '.*other\.csv', '.*table\.csv'"):
        site.run()
    assert site.run(csv_path=other, use_recorded_table=True)[1][0]["captions"][0].endswith("another")
    site.fill(csv_path=other, trigger_word="b")
    site.remove_footage()
    with pytest.raises(UserError, match="several values of trigger_word"):
        site.run(csv_path=other)
    assert site.run(csv_path=other, trigger_word="a")[1][0]["captions"][0].startswith("a")
    with pytest.raises(UserError, match=r"mistyped\.csv does not exist"):
        site.run(csv_path=str(site.footage / "mistyped.csv"))


@pytest.mark.parametrize("sizes", [(), ("path,text,num_frames,height,width", ",20,48,64")])
def test_a_table_without_its_footage_says_how_to_go_on_and_spoils_no_record(site, sizes):
    write_table(site.footage, [20, 20, 20], *sizes)
    site.fill()
    expected = site.run()
    if sizes:
        (site.footage / "0.mp4").unlink()
        site.run(csv_path=site.table)
    for clip in site.footage.glob("*.mp4"):
        clip.unlink()
    with pytest.raises(UserError, match="pass --use_recorded_table True"):
        site.run(csv_path=site.table)
    np.testing.assert_equal(site.run(csv_path=site.table, use_recorded_table=True), expected)


def test_a_cache_that_was_copied_in_part_is_refused_at_the_start(site):
    site.fill()
    (arrays,) = site.cache.glob("claims/*.npz")
    whole = arrays.read_bytes()
    arrays.write_bytes(whole[: len(whole) // 2])
    with pytest.raises(UserError, match=r"\.npz is not a claim"):
        site.opened()
    site.fill()
    next(site.cache.glob("shards/*.data")).unlink()
    _, dataset, config = site.opened()
    with pytest.raises(UserError, match=r"embeddings of '0\.mp4', '1\.mp4', '2\.mp4' are missing"):
        cache_of(config).check(dataset, config.data)


def test_with_the_footage_at_hand_no_key_is_worked_out_again_and_a_new_clip_is_still_noticed(site, monkeypatch):
    site.fill()
    _, dataset, config = site.opened(csv_path=site.table)
    with monkeypatch.context() as patch:
        patch.setattr("mindone_opensora.data.cache.keys.Keys.views", None)
        patch.setattr(Dataset, "content_digest", None)
        cache_of(config).check(dataset, config.data)
    write_video(site.footage / "1.mp4", numbered_frames(20, first=9))
    with pytest.raises(UserError, match=r"latents of '1\.mp4' are"):
        cache_of(config).check(dataset, config.data)
