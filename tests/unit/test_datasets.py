"""Several datasets in one run: their items, their repeats, their captions and their cache."""

import json
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from PIL import Image

from mindone_opensora import UserError
from mindone_opensora.config.load import Layer, read_layers, resolve_training
from mindone_opensora.config.schema import ValidationConfig
from mindone_opensora.config.stored import stored_config
from mindone_opensora.data.batching import Batcher, Cursor
from mindone_opensora.data.cache import Cache, Encoder
from mindone_opensora.data.cache.filling import fill_cache
from mindone_opensora.data.inspection import load_dataset
from mindone_opensora.data.items import Items
from mindone_opensora.data.loader import Loader
from mindone_opensora.data.losses import require_most_of_each_table
from mindone_opensora.training.validation import Validation
from tests.made_clips import frame_numbers, numbered_frames, write_video
from tests.unit.test_data_cache import compress, embed


def fill_folder(folder, lengths, caption="a cat", rate=16):
    folder.mkdir(parents=True)
    for number, length in enumerate(lengths):
        frames = numbered_frames(length, first=0 if length > 1 else number)
        if length > 1:
            write_video(folder / f"{number}.mp4", frames, rate=rate)
        else:
            Image.fromarray(frames[0]).save(folder / f"{number}.png")
        (folder / f"{number}.txt").write_text(caption.format(number))


@pytest.fixture(scope="module")
def footage(tmp_path_factory):
    folder = tmp_path_factory.mktemp("footage")
    fill_folder(folder / "long", [40])
    fill_folder(folder / "clips", [9, 11, 30], "clip {}")
    fill_folder(folder / "stills", [1] * 4, "still {}")
    fill_folder(folder / "others", [1] * 20, "other {}")
    fill_folder(folder / "fast", [40], rate=32)
    return folder


@pytest.fixture(autouse=True)
def in_the_footage(footage, monkeypatch):
    monkeypatch.chdir(footage)


def config_of(**settings):
    own = {"bucket_config": {"48x64": {1: [1.0, 2], 9: [1.0, 1], 25: [1.0, 1]}}, "max_lost_share": 0.1}
    return resolve_training([*read_layers("wan/tiny-t2v"), Layer("The base", own), Layer("The test", settings)])


def epoch_of(data, epoch=0, group=1):
    dataset = load_dataset(data)
    batcher = Batcher(dataset, data, 0, group)
    updates = islice(batcher.updates(Cursor(epoch)), batcher.updates_in_epoch(epoch))
    return dataset, [micro for update in updates for micro in update.micro_batches]


def names_in(data, epoch=0):
    dataset, micros = epoch_of(data, epoch)
    return Counter(dataset.name(clip) for micro in micros for clip in micro.clips)


def loaded(data, epoch=0, cache=None):
    dataset, micros = epoch_of(data, epoch)
    with Loader(dataset, data, 0, cache) as loader:
        return list(loader.load(micros))


def windows_of(data):
    """From the pixels that the loader gives: the first frame and the length of each sample."""
    found = [frame_numbers(clip) for batch in loaded(data) for clip in batch.pixels]
    assert all(numbers == list(range(numbers[0], numbers[0] + len(numbers))) for numbers in found)
    return sorted((numbers[0], len(numbers)) for numbers in found)


def filled(data, folder):
    summary = fill_cache(
        load_dataset(data), data, Cache(folder), text=Encoder("t5", {}, embed), video=Encoder("vae", {}, compress)
    )
    return summary.texts_written, summary.latents_written


WINDOWS = [
    ("chunk", [13], {}, [(0, 13), (13, 13), (26, 13)]),
    ("slide", [25], {"window_step": 10}, [(0, 25), (10, 25)]),
    ("uniform", [13], {"window_count": 4}, [(0, 13), (9, 13), (18, 13), (27, 13)]),
    ("uniform", [13], {"window_count": 1}, [(0, 13)]),
    ("head", [1, 14, 25], {}, [(0, 1), (0, 13), (0, 25)]),
    ("chunk", [13, 25], {}, [(0, 13), (0, 25), (13, 13), (26, 13)]),
    ("full", None, {"max_frames": 24}, [(0, 21)]),
]


@pytest.mark.parametrize("kind", ["yaml", "toml"])
@pytest.mark.parametrize(("way", "lengths", "more", "expected"), WINDOWS)
def test_the_windows_of_a_clip_of_40_frames(tmp_path, kind, way, lengths, more, expected):
    fields = {"frame_extraction": way, **more} | ({"target_frames": lengths} if lengths else {})
    if kind == "yaml":
        text = json.dumps({"datasets": [{"path": "long", **fields}]})
    else:
        theirs = {"window_step": "frame_stride", "window_count": "frame_sample"}
        text = "[general]\nresolution = [64, 48]\n[[datasets]]\nvideo_directory = 'long'\n"
        text += "".join(f"{theirs.get(name, name)} = {json.dumps(value)}\n" for name, value in fields.items())
    (path := tmp_path / f"data.{kind}").write_text(text)
    assert windows_of(config_of(dataset_config=str(path)).data) == expected


@pytest.mark.parametrize(("mode", "start"), [("", 0), ("video_clip_mode = 'single_middle'", 3)])
def test_diffusion_pipe_takes_the_longest_length_that_fits_at_every_resolution(tmp_path, mode, start):
    text = (
        f"{mode}\nresolutions = [32, 48]\nframe_buckets = [13, 33, 65]\n[[directory]]\npath = 'long'\nnum_repeats = 2"
    )
    (tmp_path / "data.toml").write_text(text)
    data = config_of(dataset_config=str(tmp_path / "data.toml")).data
    assert windows_of(data) == [(start, 33)] * 4
    assert Counter(micro.bucket for micro in epoch_of(data)[1]) == {(33, 32, 32): 2, (33, 48, 48): 2}


@pytest.mark.parametrize(
    ("stated", "numbers"), [(None, [0, 1, 2, 3, 4]), (32, [0, 2, 4, 6, 8]), (48, [0, 3, 6, 9, 12])]
)
def test_musubi_keeps_every_frame_unless_it_is_told_the_rate(tmp_path, stated, numbers):
    text = "[[datasets]]\nvideo_directory = 'fast'\nresolution = [64, 48]\ntarget_frames = [5]\n"
    (tmp_path / "data.toml").write_text(text + (f"source_fps = {stated}.0" if stated else ""))
    (batch,) = loaded(config_of(dataset_config=str(tmp_path / "data.toml")).data)
    assert frame_numbers(batch.pixels[0]) == numbers


def test_repeats_of_datasets_and_of_rows_multiply_and_add_no_cache_entry(tmp_path):
    rows = "path;text;Num Repeats;weight\nclips/0.mp4;a;2;0,5\nclips/1.mp4;b;;\nclips/2.mp4;c;1.0;3\n"
    (tmp_path / "table.csv").write_text(rows)
    (tmp_path / "once.csv").write_text(rows.replace(";2;", ";1;"))

    def data(table, *repeats):
        entries = [{"path": "stills"}, {"path": str(tmp_path / table), "video_folder": ".", "weight": 2}]
        return config_of(datasets=[each | {"num_repeats": n} for each, n in zip(entries, repeats, strict=True)]).data

    expected = {f"stills/{n}.png": 5 for n in range(4)} | {"clips/0.mp4": 6, "clips/1.mp4": 3, "clips/2.mp4": 3}
    assert names_in(data("table.csv", 5, 3)) == expected
    weights = {
        name: w for batch in loaded(data("table.csv", 1, 1)) for name, w in zip(batch.names, batch.weights, strict=True)
    }
    assert [weights[name] for name in ("stills/0.png", "clips/0.mp4", "clips/1.mp4", "clips/2.mp4")] == [1, 1, 2, 6]
    assert filled(data("once.csv", 1, 1), tmp_path / "cache") == (7, 9)
    assert filled(data("table.csv", 5, 3), tmp_path / "cache") == (0, 0)


def test_a_fraction_of_a_repeat_goes_round_the_clips():
    data = config_of(csv_path="others", num_repeats=0.25).data
    epochs = [names_in(data, epoch) for epoch in range(16)]
    assert {each.total() for each in epochs} == {5}
    assert len(total := sum(epochs, Counter())) == 20 and set(total.values()) <= {3, 4, 5}


def test_the_copies_of_a_cached_clip_take_all_of_its_windows(tmp_path):
    data = config_of(csv_path="long", num_repeats=30, image_size=(48, 64), num_frames=9).data
    _, windows = filled(data, tmp_path)
    assert len({batch.moments.tobytes() for batch in loaded(data, cache=Cache(tmp_path))}) == windows == 5


def test_regularisation_fills_half_of_an_epoch_and_has_nothing_of_the_subject():
    entries = [{"path": "stills"}, {"path": "others", "is_reg": True}]
    data = config_of(datasets=entries, num_repeats=2, trigger_word="sks", preservation_weight=3, class_word="a").data
    samples = [row for batch in loaded(data) for row in zip(batch.captions, *batch.preserved[::2], strict=True)]
    assert Counter((own.rpartition(" ")[0], held.rpartition(" ")[0], weight) for own, held, weight in samples) == {
        ("sks still", "a still", 3): 8,
        ("other", "other", 0): 8,
    }
    entries[1]["num_repeats"] = 1
    assert names_in(config_of(datasets=entries, num_repeats=2).data).total() == 28


def test_ranks_get_batches_of_like_cost_from_datasets_with_their_own_buckets():
    entries = [
        {"path": "stills", "num_repeats": 4, "image_size": [32, 32], "num_frames": 1, "batch_size": 1},
        {"path": "clips", "num_repeats": 4, "target_frames": 9},
    ]
    _, micros = epoch_of(config_of(datasets=entries).data, group=4)
    assert Counter(micro.bucket for micro in micros) == {(1, 32, 32): 16, (9, 48, 64): 12}
    assert all(len({micro.bucket for micro in micros[at : at + 4]}) == 1 for at in range(0, 28, 4))


def test_a_bad_clips_replacement_keeps_its_own_window(tmp_path):
    fill_folder(tmp_path / "clips", [13, 40])
    (tmp_path / "t.csv").write_text("path,text,num_frames,height,width\ngone.mp4,a,40,48,64\nclips/0.mp4,b,13,48,64\n")
    options = {"target_frames": 13, "frame_extraction": "chunk", "target_fps": None, "max_bad_clips": 1}
    assert windows_of(config_of(csv_path=str(tmp_path / "t.csv"), **options).data) == [(0, 13)] * 4


def test_cached_uncached_and_resumed_runs_draw_the_same_captions(tmp_path):
    rows = [
        {"path": "stills/0.png", "text": ["kept, a, b，c, d", "kept, e"]},
        {"path": "stills/1.png", "text": "x | y"},
    ]
    (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    options = {
        "tag_shuffles": 4,
        "keep_tags": 1,
        "caption_prefix": "art: ",
        "caption_separator": "|",
        "num_repeats": 20,
        "cache_dtype": "fp32",
    }
    data = config_of(csv_path=str(tmp_path / "t.jsonl"), video_folder=".", **options).data
    filled(data, tmp_path / "cache")
    plain, cached = loaded(data, 1), loaded(data, 1, Cache(tmp_path / "cache"))
    captions = [caption for batch in plain for caption in batch.captions]
    assert captions == [caption for batch in cached for caption in batch.captions]
    assert all(map(np.array_equal, embed(captions), (text for batch in cached for text in batch.text)))
    dataset = load_dataset(data)
    with Loader(dataset, data, 0) as loader:
        (resumed,) = loader.load(next(Batcher(dataset, data, 0, 1).updates(Cursor(1, 7, 1))).micro_batches)
    assert resumed.captions == plain[7].captions
    tagged = {caption for caption in captions if caption.count(",") == 4}
    assert set(captions) - tagged == {"art: kept, e", "art: x", "art: y"} and len(tagged) > 2
    assert all(text.startswith("art: kept, ") and sorted(text[11:].split(", ")) == list("abcd") for text in tagged)


def test_a_folder_is_read_as_its_dataset_says(tmp_path):
    fill_folder(tmp_path / "mixed", [1, 9])
    fill_folder(tmp_path / "mixed/below", [1])
    (tmp_path / "mixed/0.caption").write_text("one\ntwo\n")

    def read(**options):
        dataset = load_dataset(config_of(csv_path=str(tmp_path / "mixed"), **options).data)
        return {dataset.name(clip): dataset.captions_of(clip) for clip in range(len(dataset))}

    assert read(media="images").keys() == {"0.png", "below/0.png"}
    assert read(subfolders=False).keys() == {"0.png", "1.mp4"}
    own = {"subfolders": False, "caption_extension": "caption", "caption_separator": r"\n", "keep_uncaptioned": True}
    assert read(**own, trigger_word="sks") == {"0.png": ("sks one", "sks two"), "1.mp4": ("sks",)}


def test_scan_and_plan_show_each_datasets_share(script, tmp_path):
    entries = [
        {"path": "stills", "num_repeats": 3},
        {"path": "long", "target_frames": [9], "frame_extraction": "chunk"},
    ]
    (path := tmp_path / "data.yaml").write_text(json.dumps({"datasets": entries}))
    report = json.loads(script("scan", "--json -c wan/tiny-t2v", path).out)
    assert [(each["samples"], each["share"]) for each in report["plan"]["datasets"]] == [(12, 0.75), (4, 0.25)]
    assert [window["start"] for window in report["clips"][-1]["windows"]] == [0, 9, 18, 27]
    for command in ("scan", "plan"):
        printed = script(command, "-c wan/tiny-t2v --dataset_config", path).out
        assert "12     75%  stills" in printed and "4     25%  long" in printed


def test_the_digest_follows_the_datasets_and_not_their_places(tmp_path):
    def digest(first="stills", **own):
        return load_dataset(config_of(datasets=[{"path": first, **own}, {"path": "clips"}]).data).portable_digest

    fill_folder(tmp_path / "copy", [1] * 4, "still {}")
    assert digest() == digest(str(tmp_path / "copy"))
    assert len({digest(), digest(num_repeats=2), digest(weight=2), digest(frame_extraction="head")}) == 4


def test_a_stored_config_needs_no_dataset_file(tmp_path):
    (path := tmp_path / "data.toml").write_text("[[datasets]]\nvideo_directory = 'long'\ntarget_frames = [5]")
    config = config_of(dataset_config=str(path))
    path.unlink()
    again = stored_config("The run", json.loads(config.model_dump_json()))
    assert again.data.each_dataset()[0].model_dump() == config.data.each_dataset()[0].model_dump()


def test_held_out_clips_are_cut_as_the_datasets_are_and_taken_once():
    entries = [{"path": "stills", "size_buckets": [[1, 32, 32]]}, {"path": "long", "size_buckets": [[5, 32, 48]]}]
    data = config_of(datasets=[*entries, entries[1] | {"path": "fast"}], num_repeats=7).data
    validation = Validation(ValidationConfig(val_csv_path="clips"), data, 0, needs_captions=True)
    assert [micro.bucket for micro in validation.batches] == [(5, 32, 48)] * 3


def test_a_dataset_that_gives_nothing_is_refused_even_beside_larger_ones():
    entries = [{"path": "others"}, {"path": "long", "size_buckets": [[81, 32, 32]], "short_clips": "drop"}]
    data = config_of(datasets=entries).data
    with pytest.raises(UserError, match="No clip of long gets a bucket"):
        require_most_of_each_table(Items(load_dataset(data), data))


@pytest.mark.parametrize(
    ("cell", "cause"), [("-1", "not a number from 0"), ("often", "'often'"), ('"1,000"', "comma"), ("inf", "from 0")]
)
def test_a_bad_number_in_a_row_is_refused(tmp_path, cell, cause):
    (tmp_path / "t.csv").write_text(f"path,text,num_repeats\na.png,a,{cell}\n")
    with pytest.raises(UserError, match=f"Row 2 .* num_repeats .*{cause}"):
        load_dataset(config_of(csv_path=str(tmp_path / "t.csv")).data)


@pytest.mark.parametrize("rules", [1, 2])
def test_a_run_of_earlier_rules_reads_no_weights(tmp_path, rules):
    (tmp_path / "t.csv").write_text("path,text,weight\nstills/0.png,a,70 kg\n")
    data = config_of(csv_path=str(tmp_path / "t.csv"), video_folder=".", data_rules=rules).data
    assert not load_dataset(data).details


def test_too_large_an_epoch_is_refused_before_it_is_made(tmp_path):
    (tmp_path / "t.csv").write_text("path,text,num_repeats\nstills/0.png,a,1000000\n")
    with pytest.raises(UserError, match="1,000,000,000,000 samples"):
        epoch_of(config_of(csv_path=str(tmp_path / "t.csv"), video_folder=".", num_repeats=1e6).data)


def test_held_out_captions_take_what_the_subjects_datasets_agree_on():
    subject = [{"path": name, "trigger_word": "sks", "caption_prefix": name} for name in ("stills", "long")]
    data = config_of(datasets=[*subject, {"path": "others", "is_reg": True}]).data
    validation = Validation(ValidationConfig(val_csv_path="clips"), data, 0, needs_captions=True)
    assert validation.dataset.captions == ["sks clip 0", "sks clip 1", "sks clip 2"]


def test_a_dataset_with_its_own_area_keeps_the_shared_lengths():
    data = config_of(datasets=[{"path": "clips", "bucket_area": 4096}], frame_buckets=[1, 9], aspect_ratios=[1]).data
    assert {micro.bucket for micro in epoch_of(data)[1]} == {(9, 64, 64)}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"window_step": 4}, "window_step needs frame_extraction slide"),
        ({"keep_tags": 1}, "keep_tags needs tag_shuffles"),
        ({"frame_buckets": [9]}, "frame_buckets needs bucket_area"),
        ({"image_size": [32, 32], "bucket_area": 4096}, "unset one"),
    ],
)
def test_an_option_that_would_do_nothing_is_refused(settings, cause):
    for given in (settings | {"csv_path": "clips"}, {"datasets": [settings | {"path": "clips"}, {"path": "long"}]}):
        with pytest.raises(UserError, match=cause):
            config_of(**given)


def test_a_shared_option_need_serve_only_one_dataset():
    entries = [{"path": "stills"}, {"path": "long", "frame_extraction": "slide", "target_frames": 9}]
    assert names_in(config_of(datasets=entries, window_step=10).data)["long/0.mp4"] == 4


def test_a_folders_table_gives_its_details_beside_caption_files_too(tmp_path):
    fill_folder(tmp_path / "a/b", [1, 1])
    (tmp_path / "a/b/1.txt").unlink()
    (tmp_path / "a/b/metadata.csv").write_text("file_name,text,repeats,loss_mask\n0.png,,5,m.png\n1.png,b,3,N/A")
    dataset = load_dataset(config_of(csv_path=str(tmp_path / "a")).data)
    found = {dataset.name(clip): (each.repeats, each.mask) for clip, each in dataset.details.items()}
    assert found == {"b/0.png": (5, "b/m.png"), "b/1.png": (3, "")}


def test_without_subfolders_a_folders_table_adds_none_of_their_clips(tmp_path):
    fill_folder(tmp_path / "a", [1])
    fill_folder(tmp_path / "a/old", [1])
    (tmp_path / "a/metadata.csv").write_text("file_name,text\nold/0.png,b")
    assert load_dataset(config_of(csv_path=str(tmp_path / "a"), subfolders=False).data).names == ["0.png"]


@pytest.mark.parametrize(("separator", "first"), [(", ", "a 1,000 year old tree"), (". ", "A 3.5 m wall")])
def test_a_number_is_not_split_into_tags(tmp_path, separator, first):
    fill_folder(tmp_path / "a", [1], f"{first}{separator}night")
    dataset = load_dataset(config_of(csv_path=str(tmp_path / "a"), tag_shuffles=8, tag_separator=separator).data)
    assert set(dataset.captions_of(0)) == {f"{first}{separator}night", f"night{separator}{first}"}


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("{path: stills, media: videos, frame_extraction: full, max_frames: 9}", "stills has no clip that can be used"),
        ("{path: clips, frame_extraction: full, max_frames: 999, bucket_config: {32: {81: [1, 1]}}}", "997 frames"),
    ],
)
def test_scan_foresees_the_refusal_of_a_dataset(script, entry, cause):
    report = json.loads(script("scan", "--json -c wan/tiny-t2v --datasets", f"[{{path: long}}, {entry}]").out)
    assert cause in report["plan"]["refusal"]


@pytest.mark.parametrize("cell", ["0.5", "0,5", "０．５"])
def test_a_weight_is_read_as_people_type_it(tmp_path, cell):
    (tmp_path / "t.csv").write_text(f'path,text,weight\nstills/0.png,a,"{cell}"\n')
    assert load_dataset(config_of(csv_path=str(tmp_path / "t.csv"), video_folder=".").data).details[0].weight == 0.5
