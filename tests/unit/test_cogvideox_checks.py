"""What the CogVideoX trainer refuses before it opens any weights, and how it reads upstream's lists."""

import json
import re
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from mindone_opensora.base.errors import UserError
from mindone_opensora.base.files import write_json
from mindone_opensora.cli.legacy.scripts import read_request
from mindone_opensora.config.load import Layer, dump, read_layers, resolve
from mindone_opensora.data.inspection import load_dataset
from mindone_opensora.data.windows import stretched_indices
from mindone_opensora.families.cogvideox.formats import TRANSFORMERS, TransformerFormat
from mindone_opensora.families.cogvideox.options import CogVideoXTrainConfig
from mindone_opensora.modeling import loading
from mindone_opensora.training.objectives.objective import open_objective
from mindone_opensora.training.validation import Validation
from mindone_opensora.weights.export import write_folder
from tests.made_clips import write_table
from tests.reference_cases import each_case
from tests.start_images import start_images, with_start_images

CONFIGS = Path(__file__).parents[2] / "configs" / "cogvideox"


def config_of(name="tiny-i2v", **changes):
    return resolve(CogVideoXTrainConfig, [*read_layers(CONFIGS / f"{name}.yaml"), Layer("test", changes)])


@pytest.mark.parametrize("name", sorted(path.stem for path in CONFIGS.glob("*-*.yaml")))
def test_every_config_resolves_again_from_its_dump(name, tmp_path):
    config = config_of(name, data_root=str(tmp_path), caption_column="words.txt")
    (tmp_path / "dump.yaml").write_text(dump(config))
    assert resolve(CogVideoXTrainConfig, read_layers(tmp_path / "dump.yaml")) == config
    assert config.data.train_resolution == "x".join(map(str, (config.data.num_frames, *config.data.image_size)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train_resolution": "48x480x720"}, "8N + 1; the nearest valid size is 49x480x720"),
        ({"train_resolution": "49x481x730"}, "multiples of 16; the nearest valid size is 49x480x736"),
        ({"train_resolution": "0x0x0"}, "the nearest valid size is 1x16x16"),
        ({"train_resolution": "80*768*1360"}, "as in 81x768x1360"),
        ({"train_resolution": "480x720"}, "as in 49x480x720"),
        ({"num_frames": 12, "image_size": [32, 32]}, "the nearest valid size is 9x32x32"),
        ({"train_resolution": "9x32x32", "num_frames": 17}, "give the size once"),
        ({"data_root": "a", "csv_path": "b.csv"}, "unset one"),
        ({"frame_stride": 2, "transform_name": "stretch"}, "frame_stride and views_per_clip must be 1"),
        ({"image_column": "images.txt"}, "data_root, which is not set"),
        ({"bucket_config": {"64": {16: (1.0, 1)}}}, "8N + 1; the nearest valid size is 17x"),
        ({"bucket_config": {"40x64": {9: (1.0, 1)}}}, "multiples of 16; the nearest valid size is 9x48x64"),
        ({"lora_rank": 4, "training_type": "sft"}, "lora_rank does not go with training_type sft"),
        ({"preview_prompts": ["a"], "validation_dir": "lists"}, "unset one"),
        ({"model_type": "t2v"}, "Use i2v"),
        ({"transformer": {"num_layer": 1}}, "Did you mean 'num_layers'"),
        ({"transformer": {"attention_head_dim": 24}}, "must be a multiple of 16"),
    ],
)
def test_mistakes_are_named(changes, message):
    with pytest.raises(UserError, match=re.escape(message)):
        open_objective(config_of(**changes))


@pytest.mark.parametrize("form", ["5b", "5b-i2v"])
def test_the_5b_models_refuse_other_sizes_from_their_config_alone(form, tmp_path):
    write_json(tmp_path / "transformer/config.json", {"_class_name": TransformerFormat.name, **TRANSFORMERS[form]})
    write_json(tmp_path / "scheduler/scheduler_config.json", {"prediction_type": "v_prediction"})
    with pytest.raises(UserError, match="--train_resolution 17x480x720"):
        open_objective(config_of("5b-lora", model_path=str(tmp_path), train_resolution="17x256x256"))


def test_buckets_replace_a_files_resolution_and_their_sides_are_multiples_of_16():
    data = config_of("1.5-t2v-lora", bucket_config={"240p": {1: (1.0, 4), 49: (1.0, 1)}}).data
    shapes = [shape for _, shapes in data.batch_shapes() for shape in shapes]
    assert (1, 49, 240, 432) in shapes and (4, 1, 320, 320) in shapes
    assert not any(shape.height % 16 or shape.width % 16 for shape in shapes)


@pytest.mark.parametrize(
    ("form", "buckets", "message"),
    [
        ("5b", {"480x720": {1: (1.0, 4), 25: (1.0, 1), 49: (1.0, 1)}}, None),
        ("5b", {"480p": {49: (1.0, 1)}}, "trains at 480x720 only"),
        ("5b-i2v", {"480x720": {17: (1.0, 1), 25: (1.0, 1)}}, None),
        ("5b-i2v", {"480x720": {25: (1.0, 1), 49: (1.0, 1)}}, "learned positions for 49 frames"),
    ],
)
def test_the_5b_models_mix_the_lengths_that_their_positions_allow(form, buckets, message):
    config = config_of(preset=form, transformer={}, bucket_config=buckets)
    with pytest.raises(UserError, match=message) if message else nullcontext():
        assert open_objective(config).model.architecture.num_layers == 42


def test_a_model_with_learned_positions_asks_what_to_do_with_a_short_clip_before_it_caches(script, tmp_path):
    write_table(tmp_path, [60, 30])
    line = "-c cogvideox/tiny-i2v --preset 5b-i2v --transformer {} --train_resolution 49x480x720 --gen_fps 24"
    line += f" --csv_path {tmp_path}/table.csv --output_path {tmp_path}/out --cache_folder {tmp_path}/cache"
    assert "--short_clips drop or repeat_last" in script("train", line, status=2).err
    assert not (tmp_path / "cache").exists()


def test_lora_rank_and_training_type_each_override_the_other_in_an_earlier_file(tmp_path):
    adapted = config_of("5b-sft", lora_rank=4)
    assert (adapted.adapters().lora_rank, adapted.adapters().lora_alpha) == (4, 64)
    (tmp_path / "dump.yaml").write_text(dump(adapted))
    for change, rank in (({}, 4), ({"training_type": "sft"}, None), ({"rank": 8}, 8)):
        layers = [*read_layers(tmp_path / "dump.yaml"), Layer("test", change)]
        assert resolve(CogVideoXTrainConfig, layers).adapters().lora_rank == rank


@each_case("cogvideox", having="frame_selection")
def test_frames_are_chosen_as_upstream_chooses_them(case):
    for entry in case["frame_selection"]:
        assert list(stretched_indices(entry["video_frames"], entry["train_frames"])) == entry["indices"]


@pytest.fixture
def lists(tmp_path):
    """The second clip is missing, and the third is the first again."""
    for level in (10, 20, 30):
        Image.new("RGB", (20, 8), (level,) * 3).save(tmp_path / f"{level}.png")
    (tmp_path / "clips.txt").write_text("10.png\nabsent.mp4\n\n10.png\n")
    (tmp_path / "words.txt").write_text("a\n b \nc\n")
    (tmp_path / "starts.txt").write_text("20.png\n10.png\n30.png\n")
    lists = {"data_root": str(tmp_path), "video_column": "clips.txt", "caption_column": "words.txt"}
    return lists | {"short_clips": "repeat_last"}


@pytest.mark.parametrize(("image_column", "levels"), [("starts.txt", [20, 30]), (None, [10, 10])])
def test_each_clip_keeps_its_image_when_others_are_left_out(lists, image_column, levels):
    data = config_of(**lists, image_column=image_column).data
    dataset = load_dataset(data)
    images = start_images(dataset, data, (1, 16, 16))
    assert dataset.captions == ["a", "c"]
    assert np.array_equal(images, np.broadcast_to(np.reshape(levels, (2, 1, 1, 1, 1)), (2, 1, 16, 16, 3)))


@pytest.mark.parametrize(("name", "message"), [("starts.txt", "List exactly 3"), ("words.txt", "has 1 prompts")])
def test_lists_must_be_equally_long(lists, tmp_path, name, message):
    (tmp_path / name).write_text("10.png\n")
    data = config_of(**lists, image_column="starts.txt").data
    with pytest.raises(UserError, match=message):
        with_start_images(load_dataset(data), data)


def test_a_flag_changes_one_part_of_a_files_resolution():
    changed = [config_of("5b-lora", **change).data for change in ({"num_frames": 25}, {"image_size": (32, 64)})]
    assert [(data.num_frames, *data.image_size) for data in changed] == [(25, 480, 720), (49, 32, 64)]


def test_held_out_clips_do_not_take_the_lists_for_their_columns(lists, tmp_path):
    (tmp_path / "val.csv").write_text("path,text\n20.png,held out\n")
    config = config_of(**lists, image_column="starts.txt", val_csv_path=str(tmp_path / "val.csv"))
    assert Validation(config.validation, config.data, 0, needs_captions=True).dataset.captions == ["held out"]


@pytest.mark.parametrize(
    ("flags", "message"), [("--val_csv_path absent.csv", "absent.csv"), ("--target_modules to_qq", "to_qq")]
)
def test_a_mistake_is_found_before_the_cache_is_filled(flags, message, lists, tmp_path, script):
    line = " ".join(f"--{name} {value}" for name, value in lists.items()) + f" {flags} --output_path {tmp_path}/out"
    objective = open_objective(config_of())
    base = tmp_path / "base"
    write_folder(
        loading.new_weights(objective.model.architecture, 0),
        loading.describe_architecture(objective.model.architecture),
        base,
    )
    line += f" -c cogvideox/tiny-i2v --training_type lora --pretrained_model_path {base}"
    assert message in script("train", line, status=2).err and not (tmp_path / "cache").exists()


def test_the_script_takes_upstreams_flags(tmp_path):
    line = (
        f"--model_path THUDM/CogVideoX-5b --model_name cogvideox-t2v --model_type t2v --training_type sft "
        f"--output_dir out --report_to tensorboard --data_root {tmp_path} --caption_column a.txt --video_column b.txt "
        "--train_resolution 49x480x720 --train_epochs 3 --mixed_precision bf16 --beta2 0.99 --num_workers 2 "
        "--pin_memory True --checkpointing_steps 10 --do_validation false --validation_dir v --zero_stage 3"
    )
    config = read_request("scripts/train_cogvideox.py", line.split()).config
    assert (config.data.csv_path, config.data.prompt_list) == (str(tmp_path / "b.txt"), tmp_path / "a.txt")
    assert (config.run.output_path, config.run.epochs, config.run.ckpt_save_steps) == ("out", 3, 10)
    assert (config.optimizer.betas, config.optimizer.start_learning_rate) == ((0.9, 0.99), 2e-5)
    assert config.run.use_recompute and config.preview.validation_dir is None and config.parallel.zero_stage == 3


def test_plan_knows_the_released_models_without_a_download(script):
    path = Path(__file__).parents[2] / "configs/cogvideox/5b-sft.yaml"
    sharded, whole = (
        json.loads(script("plan", f"--json --use_recompute full --zero_stage {stage} -c", path).out) for stage in (3, 0)
    )
    assert 15 < sharded["buckets"][0]["peak_gib"] < 20 and sharded["fits"]
    assert not whole["fits"] and whole["cheapest"]["sequence_parallel_shards"] == 1


@pytest.mark.slow
def test_plan_counts_a_shared_sample_and_a_sharded_frozen_model(script):
    def peak(options):
        return json.loads(script("plan", f"--json --use_recompute full -c cogvideox/1.5-t2v-lora {options}").out)[
            "buckets"
        ][0]["peak_gib"]

    shared = peak("--sequence_parallel_shards 8")
    assert peak("") > 28 and shared < 16 and peak("--sequence_parallel_shards 8 --zero_stage 3") < shared - 8
