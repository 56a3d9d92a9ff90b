"""Aspect tables, buckets, frame selection, transforms and masks against Open-Sora 1.1 and 1.2."""

import itertools
from collections import Counter

import numpy as np
import pytest
from PIL import Image
from pydantic import TypeAdapter

from mindone_opensora.base.errors import UserError
from mindone_opensora.cli.legacy.tables.common import BUCKET_RULES
from mindone_opensora.conditioning.mask_ratios import MaskRatios, draw_frame_mask
from mindone_opensora.conditioning.mask_strategy import apply_strategy
from mindone_opensora.config.buckets import named_resolutions
from mindone_opensora.config.data import DataConfig
from mindone_opensora.data.aspect import frame_count, image_size
from mindone_opensora.data.buckets import TOO_SHORT, Buckets
from mindone_opensora.data.windows import View, frame_indices, last_start, read_window
from mindone_opensora.media.transforms import fit_frame, normalise
from tests.made_clips import write_video
from tests.reference_cases import assert_close, each_case, find_cases


def with_rows_that_have(key):
    cases = find_cases("data", lambda m: any(key in row for row in m.get("cases", ())))
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.path.stem)


def aspect_tables():
    return find_cases("data", lambda meta: meta["upstream"] == "v1.2" and "resolutions" in meta)[0]["resolutions"]


def assert_frequencies(counts, probabilities):
    """Five standard errors, and nothing that has no probability."""
    draws = sum(counts.values())
    assert set(counts) <= set(probabilities)
    for outcome, p in probabilities.items():
        assert abs(counts[outcome] - p * draws) <= 5 * np.sqrt(max(p * (1 - p), 0) * draws) + 2, outcome


@each_case("data", having="resolutions")
def test_aspect_tables(case):
    for name, table in case["resolutions"].items():
        ours = named_resolutions()[name]
        assert ours.pixels == table["pixels"]
        assert [(key, list(size)) for key, size in ours.sizes.items()] == list(table["sizes"].items())
        for ratio, key in case.meta.get("aspect_ratio_names", {}).items():
            if key in table["sizes"]:
                assert list(image_size(name, ratio)) == table["sizes"][key]
    for name, frames in case.meta.get("num_frames_names", {}).items():
        assert frame_count(name) == frames


def test_ratio_names_also_work_for_the_square_tables():
    assert image_size("512", "1:1") == (512, 512)
    assert image_size("256", "9:16") == (192, 336)


def bucket_odds(group, tables, frames, height, width, strict):
    """Walks the tree of upstream's coin flips. Outcomes are (resolution, frames, height, width, batch size) or None."""
    config, interval = group["bucket_config"], group["frame_interval"]
    odds = Counter()

    def visit(names, weight):
        if not names:
            odds[None] += weight
        elif height * width < 0.8 * tables[names[0]]["pixels"]:
            visit(names[1:], weight)
        else:
            lengths = sorted(map(int, config[names[0]]), reverse=True)
            try_lengths(names, [n for n in lengths if (n == 1) == (frames == 1)], weight)

    def try_lengths(names, lengths, weight):
        if not lengths:
            return visit(names[1:], weight)
        chance, batch_size = config[names[0]][str(lengths[0])]
        accept, keep = chance if isinstance(chance, list) else (chance, 1)
        if frames > 1 and frames < lengths[0] * interval + strict:
            return try_lengths(names, lengths[1:], weight)
        sizes = tables[names[0]]["sizes"]
        size = sizes[min(sizes, key=lambda key: abs(float(key) - height / width))]
        odds[(names[0], lengths[0], *size, batch_size)] += weight * keep * accept
        if keep * (1 - accept):
            visit(names[1:], weight * keep * (1 - accept))
        if keep < 1:
            try_lengths(names, lengths[1:], weight * (1 - keep))

    visit(sorted(config, key=lambda name: -tables[name]["pixels"]), 1.0)
    return {outcome: p for outcome, p in odds.items() if p > 0}


def outcome_of(bucket):
    return (bucket.resolution, *bucket.shape, bucket.batch_size)


@each_case("data", having="groups")
def test_bucket_assignment(case):
    tables, copies = aspect_tables(), 3000
    for group in case["groups"]:
        config = DataConfig(bucket_config=group["bucket_config"], frame_stride=group["frame_interval"], **BUCKET_RULES)
        buckets = Buckets(np.repeat([row[:3] for row in group["rows"]], copies, axis=0), config)
        assert len(buckets.all) == group["num_buckets"]
        drawn = buckets.draw(seed=group.get("seed", 0), epoch=0).reshape(-1, copies)
        for position, (*size, result) in enumerate(group["rows"]):
            upstream = bucket_odds(group, tables, *size, strict=True)
            assert (result and (*result[:2], *result[3:])) in upstream
            # Upstream's odds, except for a clip exactly as long as a bucket.
            expected = bucket_odds(group, tables, *size, strict=False)
            lengths = {int(n) * config.frame_stride for entries in group["bucket_config"].values() for n in entries}
            assert size[0] in lengths or expected == upstream
            ours = {outcome_of(bucket): p for bucket, p in buckets.odds(position * copies).items()}
            assert ours == pytest.approx({outcome: p for outcome, p in expected.items() if outcome})
            counts = Counter()
            for number, count in Counter(drawn[position].tolist()).items():
                counts[outcome_of(buckets.all[number]) if number >= 0 else None] += count
            assert_frequencies(counts, expected)


@pytest.mark.parametrize("stride", [1, 3])
def test_a_clip_exactly_as_long_as_a_bucket_fits_it(stride):
    config = DataConfig(bucket_config={"144p": {51: (1.0, 1)}}, frame_stride=stride, **BUCKET_RULES)
    buckets = Buckets(np.array([[51 * stride, 144, 256], [51 * stride - 1, 144, 256]]), config)
    exact, shorter = buckets.draw(0, 0)
    assert buckets.all[exact].shape == (51, 144, 256)
    assert shorter == TOO_SHORT


@each_case("data", having="stages")
def test_training_presets_are_accepted_unchanged(case):
    for stage in case["stages"].values():
        parsed = DataConfig(bucket_config=stage["bucket_config"]).model_dump(mode="json")["bucket_config"]
        assert parsed == stage["bucket_config"]
        ratios = TypeAdapter(MaskRatios).validate_python(stage["mask_ratios"])
        assert list(ratios.values())[: len(stage["mask_ratios"])] == list(stage["mask_ratios"].values())
        assert sum(ratios.values()) == pytest.approx(1)


@with_rows_that_have("total_frames")
def test_frame_selection(case):
    for row in case["cases"]:
        extent, result = (row["total_frames"], row["num_frames"], row["frame_interval"]), row["result"]
        if "error" in result:
            fixed = DataConfig(image_size=(8, 8), num_frames=extent[1], frame_stride=extent[2], **BUCKET_RULES)
            assert Buckets(np.array([[extent[0], 8, 8]]), fixed).draw(0, 0).tolist() == [TOO_SHORT]
        else:
            assert (result["min_start"], result["max_start"]) == (0, last_start(*extent))
            assert frame_indices(*extent, start=0).tolist() == result["indices_at_min_start"]


def test_a_clip_too_short_for_upstream_can_repeat_its_last_frame():
    assert frame_indices(3, 5, 1, start=0).tolist() == [0, 1, 2, 2, 2]


@each_case("data", "transforms", upstream="v1.2")
def test_transforms(case, tmp_path):
    level = 2 / 255
    for row in case["cases"]:
        size, index = tuple(row["target"]), row["index"]
        clip = np.ascontiguousarray(case.tensors[f"in.clip_{index}"].transpose(0, 2, 3, 1))
        video = case.tensors[f"out.video_{index}"].swapaxes(0, 1)
        exact = np.stack([fit_frame(frame.astype(np.float32), size, row["transform"]) for frame in clip])
        assert_close(normalise(exact), video, 1e-5)

        # Training reads files, and keeps bytes, which round to a level.
        write_video(tmp_path / "clip.mkv", clip, "ffv1", pix_fmt="bgr0")
        Image.fromarray(clip[0]).save(tmp_path / "still.png")
        for name, expected in (("clip.mkv", video), ("still.png", case.tensors[f"out.image_{index}"][:, None])):
            window = read_window(tmp_path / name, View((expected.shape[1], *size), 0, 1, row["transform"], "av"))
            assert_close(normalise(window.values), expected, 1e-5, absolute=level)


def mask_odds(kind, length):
    """Every mask of a kind with its probability."""
    odds, kind = Counter(), kind.removeprefix("mask_")
    if length == 1 or kind in ("identity", "no"):
        odds["1" * length] = 1
    elif kind == "intepolate":
        odds.update({("01" * length)[:length]: 0.5, ("10" * length)[:length]: 0.5})
    elif kind == "random":
        rho = np.linspace(0.1, 0.9, 2001)
        for mask in map("".join, itertools.product("01", repeat=length)):
            p = np.mean(rho ** mask.count("0") * (1 - rho) ** mask.count("1"))
            odds[mask if "1" in mask else mask[:-1] + "1"] += p
    else:
        counts = range(1, length // 4 + 1) if kind.startswith("quarter") else [1]
        for n in counts:
            masks = {
                "head": ["0" * n + "1" * (length - n)],
                "tail": ["1" * (length - n) + "0" * n],
                "head_tail": ["0" * n + "1" * (length - 2 * n) + "0" * n],
                "random": ["1" * start + "0" * n + "1" * (length - n - start) for start in range(length - n + 1)],
            }[kind.split("_", 1)[1]]
            odds.update(dict.fromkeys(masks, 1 / len(counts) / len(masks)))
    return odds


def draw_masks(length, ratios, draws):
    rng = np.random.default_rng(0)
    return Counter("".join("01"[bit] for bit in draw_frame_mask(rng, length, ratios).tolist()) for _ in range(draws))


@each_case("data", having="possible_masks")
def test_each_kind_of_mask(case):
    for kind, lengths in case["possible_masks"].items():
        for length, expected in lengths.items():
            if "error" in expected or expected == ["0" * int(length)]:
                continue  # upstream raises, or its loss is NaN: see the test below
            counts = draw_masks(int(length), {kind: 1.0}, 1000)
            if isinstance(expected, list):
                assert set(mask_odds(kind, int(length))) == set(expected)
                assert_frequencies(counts, mask_odds(kind, int(length)))
            else:
                mean = sum(mask.count("1") * count for mask, count in counts.items()) / 1000 / int(length)
                assert mean == pytest.approx(expected["mean_fraction_true"], abs=0.04)
                assert ("0" * int(length) in counts) == expected["all_false_seen"]


@each_case("data", having="possible_masks")
def test_mixture_of_masks(case):
    ratios, masks = case["seeded"]["mask_ratios"], case["seeded"]["masks"]
    odds = Counter()
    for kind, ratio in ({"identity": 1 - sum(ratios.values())} | ratios).items():
        odds.update({mask: ratio * p for mask, p in mask_odds(kind, len(masks[0])).items()})
    assert all(odds[mask] > 0 for mask in masks)
    assert_frequencies(draw_masks(len(masks[0]), ratios, 10_000), odds)


@pytest.mark.parametrize(
    ("kind", "length", "masks"),
    [("quarter_head", 2, {"01"}), ("quarter_random", 3, {"011", "101", "110"}), ("image_head_tail", 2, {"01"})],
)
def test_masks_on_which_upstream_fails_leave_a_frame_to_predict(kind, length, masks):
    assert set(draw_masks(length, {kind: 1.0}, 50)) == masks


@with_rows_that_have("strategy")
def test_mask_strategies(case):
    for row in case["cases"]:
        noise = np.full((2, row["latent_frames"], 1, 1), -1.0)
        references = [
            np.tile(np.stack([np.full(length, number), np.arange(length)])[..., None, None], 1)
            for number, length in enumerate(row["reference_lengths"])
        ]
        arguments = (noise, references, row["strategy"] or "", row["loop"], row["align"], case["upstream"] == "v1.1")
        if case["upstream"] == "v1.1" and row["result"] == {"error": "RuntimeError"}:
            continue  # a length that does not fit, which we cut as 1.2 does
        if "error" in row["result"]:
            with pytest.raises(UserError):
                apply_strategy(*arguments)
            continue
        latent, mask = apply_strategy(*arguments)
        assert mask.tolist() == pytest.approx(row["result"]["mask"])
        assert latent[:, :, 0, 0].T.tolist() == [source or [-1, -1] for source in row["result"]["source"]]


@pytest.mark.parametrize(("repeats", "given"), [(False, 1), (True, 3)])
def test_only_1_1_repeats_a_single_reference_frame(repeats, given):
    latent, mask = apply_strategy(np.zeros((1, 5)), [np.ones((1, 1))], "0,0,0,0,3", repeats_one_frame=repeats)
    assert latent[0].tolist() == (1 - mask).tolist() == [1] * given + [0] * (5 - given)
