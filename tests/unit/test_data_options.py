"""Mistakes in data options, prompts and mask strategies are named."""

import numpy as np
import pytest
from pydantic import TypeAdapter, ValidationError

from mindone_opensora import UserError
from mindone_opensora.conditioning.mask_ratios import MaskRatios
from mindone_opensora.conditioning.mask_strategy import apply_strategy
from mindone_opensora.config.buckets import resolution
from mindone_opensora.config.data import DataConfig
from mindone_opensora.data.aspect import frame_count, image_size
from mindone_opensora.data.captions import clean_caption
from mindone_opensora.sampling.prompts import loop_texts, read_prompts, split_json


@pytest.mark.parametrize(
    ("buckets", "message"),
    [
        ({"721p": {1: [1, 1]}}, "Did you mean '720p'"),
        ({"36": {1: [1, 1]}}, "multiple of 8"),
        ({"32": {1: [[1, 1], 1]}}, "not a pair"),
        ({"32": {5: [0.5, None]}}, "needs a batch size"),
        ({"32": {5: [0.5, 0]}}, "needs a batch size"),
        ({"32": {5: [1.5, 1]}}, "less than or equal to 1"),
        ({"32": {0: [1, 1]}}, "greater than or equal to 1"),
        ({"32": {5: [0, 0]}}, "no entry"),
    ],
)
def test_bad_bucket_configs(buckets, message):
    with pytest.raises(ValidationError, match=message):
        DataConfig(bucket_config=buckets)


def test_numbers_and_strings_are_both_accepted():
    config = DataConfig(bucket_config={256: {"51": ["0.5", "2"], 102: [0.0, 0]}}, image_size=("8", "16"))
    assert (config.bucket_config, config.image_size) == ({"256": {51: (0.5, 2), 102: (0, 0)}}, (8, 16))


def test_derived_resolutions():
    assert list(resolution("32").sizes.values()) == [(24, 40), (32, 32), (40, 24)]
    assert image_size("64", "9:16") == (48, 88)


def test_mask_ratios_under_all_their_names():
    ratios = TypeAdapter(MaskRatios)
    assert ratios.validate_python({"intepolate": "0.25"}) == {"interpolate": 0.25, "identity": 0.75}
    assert ratios.validate_python({"mask_no": 0.5, "mask_image_head": 0.5}) == {"identity": 0.5, "image_head": 0.5}
    for wrong, message in [
        ({"image_hed": 0.1}, "Did you mean 'image_head'"),
        ({"random": 0.7, "image_head": 0.7}, "add up to 1.4"),
        ({"identity": 0.5}, "add up to 0.5"),
        ({"intepolate": 0.1, "interpolate": 0.1}, "twice"),
    ]:
        with pytest.raises(ValidationError, match=message):
            ratios.validate_python(wrong)


def test_lengths_and_ratios():
    assert [frame_count(length) for length in (17, "17", " 6S")] == [17, 17, 153]
    for length in ("3s", "0", "-1", "1.5", "999999"):
        with pytest.raises(UserError, match="not a length"):
            frame_count(length)
    for name, ratio in (("720p", "556"), ("720p", "1:9"), ("720p", "0:1"), ("big", "1:1")):
        with pytest.raises(UserError):
            image_size(name, ratio)


def test_prompt_files(tmp_path):
    (tmp_path / "p.txt").write_bytes(" A café, at dusk\r\n\r\n|0|a|1|b\r\n".encode("utf-16"))
    (tmp_path / "p.csv").write_text('id,Caption\n1,"A café, at dusk"\n2,\n3,|0|a|1|b\n', encoding="utf-8")
    (tmp_path / "one.csv").write_text("caption\nA café, at dusk\n|0|a|1|b\n", encoding="utf-8")
    for name in ("p.txt", "p.csv", "one.csv"):
        assert read_prompts(tmp_path / name) == ["A café, at dusk", "|0|a|1|b"]
    (tmp_path / "none.txt").write_text("\n")
    for name in ("none.txt", "absent.txt"):
        with pytest.raises(UserError, match=name):
            read_prompts(tmp_path / name)


@pytest.mark.parametrize(
    "prompt", ["|0|a|b", "|0|a|x|b", "|0|a|2|b|1|c", 'a{"mask_strategy": 0}', "x" * 10_001], ids=len
)
def test_bad_prompts(prompt):
    with pytest.raises(UserError):
        list(map(clean_caption, loop_texts(split_json(prompt).text, 2)))


def test_broken_markup_is_cleaned_like_any_text():
    assert clean_caption("a <![x cat").endswith("cat")


def test_a_group_that_copies_nothing_is_reported(caplog):
    _, mask = apply_strategy(np.zeros((1, 5, 1, 1)), [np.ones((1, 3, 1, 1))], "0,0,3")
    assert mask.all()
    assert "has no effect" in caplog.text


@pytest.mark.parametrize("strategy", ["0,0,-5,0,5", "0,0,0,6", "0,0,0,0,0", "0,0,0,0,1,nan", "0,-1", "x"])
def test_bad_mask_strategies(strategy):
    with pytest.raises(UserError, match="mask strategy"):
        apply_strategy(np.zeros((1, 5, 1, 1)), [np.ones((1, 3, 1, 1))], strategy)
