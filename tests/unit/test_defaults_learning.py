"""With default settings, a run learns from its captions, and its average is one of trained weights."""

import dataclasses
import json

import numpy as np
import pytest

from mindone_opensora import UserError
from mindone_opensora.cli.legacy.scripts import read_request
from mindone_opensora.config.encoders import TextConfig
from mindone_opensora.config.schema import OptimizerConfig
from mindone_opensora.config.stored import as_it_began, stored_config
from mindone_opensora.data.batching import MicroBatch
from mindone_opensora.data.cache import Cache, Encoder
from mindone_opensora.data.cache.filling import fill_cache
from mindone_opensora.data.cache.keys import TextNeeds
from mindone_opensora.data.captions import clean_caption, has_words_at_risk
from mindone_opensora.data.inspection import load_dataset
from mindone_opensora.data.loader import LoadedBatch
from mindone_opensora.data.losses import load_training_set
from mindone_opensora.encoders.text import TextEncoder
from mindone_opensora.families.cogvideox.encoders import ClipAutoencoder
from mindone_opensora.training.ema import MovingAverage
from mindone_opensora.training.objectives.objective import open_objective
from mindone_opensora.weights.run import sampling_defaults
from mindone_opensora.weights.store import as_weights
from tests.made_clips import write_table
from tests.unit.test_data_cache import embed
from tests.unit.test_defaults_footage import config_of

WORDS = ["p3rson", "sks2024", "r2d2", "c3po", "a380", "4x4", "ohwx_man_v2_final_b", "shipping", "epsilon", "1234567"]


def averaged(values, decay):
    average = MovingAverage(decay, OptimizerConfig().ema_warmup)
    average.add(np.ones(1, np.float32))
    for update, value in enumerate(values, 1):
        average.follow([np.full(1, value, np.float32)], update)
    return average.part(0).item()


def test_the_average_forgets_the_starting_weights_and_ends_at_its_decay():
    assert averaged([0] * 10, 0.9999) < 1e-4
    assert averaged(range(1, 2001), 0.9999) == pytest.approx(1800, rel=0.01)
    assert averaged(range(1, 2001), 0.9) == pytest.approx(1991, abs=0.01)


@pytest.mark.parametrize(("written", "word"), [*zip(WORDS, WORDS, strict=True), ("<sks>", "sks"), ("@Zorv", "zorv")])
def test_a_trigger_word_reaches_the_encoder(written, word):
    encoder = TextEncoder(TextConfig(t5_model_name_or_path="random:tiny"), max_tokens=16)
    ids, _ = encoder.tokens([f"A {written} walks."])
    assert ids[0, :-1].tolist() == encoder.vocabulary(f"a {word} walks.")
    assert word not in clean_caption(f"A {written} walks.").split()


@pytest.mark.parametrize(
    ("text", "cleaned"),
    [
        ("<b>p3rson</b> at https://x.org/a “sings” &amp; waves...", 'p3rson at "sings" waves'),
        ("A 4K close-up, slow-moving (well-lit) t-shirt.", "a 4k close up, slow moving well lit t shirt."),
    ],
)
def test_the_rest_of_such_a_caption_is_cleaned_as_ever(text, cleaned):
    assert has_words_at_risk(text) and clean_caption(text, keeps_words=True) == cleaned


def test_only_captions_with_such_words_are_embedded_again(tmp_path):
    data = config_of("opensora-v1-2/tiny", csv_path=write_table(tmp_path, [5, 5])).data
    (tmp_path / "table.csv").write_text("path,text\n0.mp4,A cat. aesthetic score: 6.5.\n1.mp4,p3rson waves\n")
    dataset, text = load_dataset(data), Encoder("t5", {}, embed)
    for keeps_words, written in ((False, 2), (True, 1), (False, 0)):
        cache = Cache(tmp_path / "cache", TextNeeds(keeps_words))
        assert fill_cache(dataset, data, cache, text=text, video=None).texts_written == written


def test_an_earlier_run_and_the_old_scripts_clean_as_they_did():
    def remembered(**record):
        return sampling_defaults(as_weights("run", {}, config={"sampling_defaults": record})).get("keep_words")

    assert remembered(clean_captions=True) is False and remembered() is None
    assert remembered(**open_objective(config_of("opensora-v1-2/tiny")).model.record()) is True
    for name, line in (("train", "--model_version v1.2"), ("inference", "--model_version v1.2"), ("infer_t5", "")):
        assert not read_request(f"scripts/{name}.py", line.split()).config.text.keep_words


@pytest.mark.parametrize(
    ("name", "changes", "kept"),
    [
        ("opensora-v1-2/tiny", {}, [0, 1, 5]),
        ("opensora-v1-2/tiny", {"keep_words": False}, [0, 1]),
        ("cogvideox/tiny-t2v", {}, [0, 1, 4, 5]),
        ("opensora-v1-2/tiny", {"data_rules": 1}, range(6)),
        ("wan/tiny-t2v", {}, range(6)),
    ],
)
def test_a_row_of_whose_caption_nothing_is_left_is_left_out(tmp_path, name, changes, kept):
    captions = ["A cat.", "A cat 猫", "一只猫。", "قطة 🐈", "https://x.org/cat", "p3rson"]
    table = write_table(tmp_path, [5])
    (tmp_path / "table.csv").write_text("path,text\n" + "".join(f"0.mp4,{c}\n" for c in captions), encoding="utf-8")
    dataset = load_training_set(config_of(name, csv_path=table, **changes))
    assert dataset.captions == [captions[row] for row in kept] and len(dataset.rejected) == 6 - len(kept)


def stored_batch(index, objective, count=40):
    """Latents and embeddings as from a cache."""
    moments, shape = np.ones((count, 8, 1, 4, 6), np.float32), (1, 32, 48)
    texts = [np.ones((objective.model.architecture.model_max_length, 64), np.float32)] * count
    micro, names = MicroBatch(0, index, shape, tuple(range(count))), ["a"] * count
    return LoadedBatch(micro, micro.clips, names, names, np.ones(count), moments=moments, text=texts)


@pytest.mark.parametrize("name", ["wan/tiny-t2v", "cogvideox/tiny-t2v", "opensora-v1-2/tiny"])
@pytest.mark.parametrize(
    ("changes", "share"), [({}, 0.1), ({"lora_rank": 2}, 0), ({"lora_rank": 2, "class_dropout_prob": 0.5}, 0.5)]
)
def test_full_training_drops_a_tenth_of_the_captions_and_a_lora_none(name, changes, share):
    objective = open_objective(config_of(name, **changes))
    objective.model.fit_to_encoders()
    objective._dynamic, length = True, objective.model.architecture.model_max_length
    objective.model.text.embed = lambda texts: [np.full((length, 64), len(text), np.float32) for text in texts]

    def dropped(inputs):
        return inputs["dropped"] if "dropped" in inputs else ~inputs["text"].any((1, 2))

    batches = [(stored_batch(index, objective), np.random.default_rng(index)) for index in range(25)]
    found = np.mean([dropped(objective.prepare(*batch)) for batch in batches])
    assert found == pytest.approx(share, rel=0.25)
    assert not any(dropped(objective.validation_inputs(*batch, 1)[0]).any() for batch in batches)


def test_a_cache_holds_the_empty_caption_for_a_job_that_drops_captions(tmp_path):
    data = config_of("wan/tiny-t2v", csv_path=write_table(tmp_path, [20])).data
    dataset, text = load_dataset(data), Encoder("t5", {}, lambda texts: [np.full((1, 2), len(t)) for t in texts])
    plain, dropping = (Cache(tmp_path / "cache", TextNeeds(drops_captions=drops)) for drops in (False, True))
    fill_cache(dataset, data, plain, text=text, video=None)
    with pytest.raises(UserError, match="lacks the empty caption"):
        dropping.check(dataset, data)
    assert fill_cache(dataset, data, dropping, text=text, video=None).texts_written == 1
    assert plain.prune(dataset, data)[0] == 0
    dropping.check(dataset, data)
    assert dropping.empty_text().tolist() == [[0, 0]]


def test_cogvideox_1_5_trains_on_image_latents_of_the_size_that_sampling_gives(monkeypatch):
    monkeypatch.setattr(ClipAutoencoder, "moments", lambda *_: np.repeat([1.0, 0.0], 4).reshape(1, 8, 1, 1, 1))
    objective = open_objective(config_of("cogvideox/tiny-i2v", class_dropout_prob=0))
    vae, objective._dynamic = objective.model.vae, True
    vae.architecture = dataclasses.replace(vae.architecture, scaling_factor=0.7, invert_scale_latents=True)
    batch = dataclasses.replace(
        stored_batch(0, objective, 1), conditions={"start_image": np.zeros((1, 1, 32, 48, 3), np.uint8)}
    )
    assert objective.prepare(batch, np.random.default_rng(0))["image"] == pytest.approx(1 / 0.7)


def earlier_settings(name, **values):
    """A checkpoint's config, from before the options that mended the defaults."""
    settings = json.loads(config_of(name, **values).model_dump_json())
    later = ("ema_warmup", "keep_words", "small_clips", "data_rules", "max_lost_share", "max_views_per_clip")
    for section in filter(lambda part: isinstance(part, dict), settings.values()):
        for option in (*later, *["class_dropout_prob"] * ("opensora" not in name)):
            section.pop(option, None)
    return settings


def test_a_resumed_run_keeps_its_rules_also_at_its_next_resume_unless_the_user_sets_another():
    upstreams = {"transform_name": "stretch", "short_clips": "repeat_last", "views_per_clip": 1}
    settings = earlier_settings("cogvideox/1.5-i2v-sft", invert_image_scale=False, **upstreams)
    for _ in range(2):
        config = as_it_began(config_of("cogvideox/1.5-i2v-sft"), settings)
        assert config == stored_config("a checkpoint", settings)
        assert config.data.model_dump(include={*upstreams, "target_fps"}) == upstreams | {"target_fps": None}
        assert not (config.model.invert_image_scale or config.caption_dropout() or config.optimizer.ema_warmup)
        settings = json.loads(config.model_dump_json())
    assert as_it_began(config_of("cogvideox/1.5-i2v-sft", ema_warmup=True), settings).optimizer.ema_warmup


def test_a_run_of_today_resumes_with_its_own_config():
    for name in ("cogvideox/5b-lora", "wan/2.1-t2v-1.3b-full", "opensora-v1-2/stage1", "causalvae/train"):
        config = config_of(name)
        assert as_it_began(config, json.loads(config.model_dump_json())).model_dump() == config.model_dump()
