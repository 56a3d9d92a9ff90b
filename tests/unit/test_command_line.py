"""Help, other trainers' names for options, and limits."""

import json
import logging
import resource
import shlex
import tempfile
import time
from contextlib import contextmanager
from typing import get_args

import numpy as np
import pytest
import yaml

from mindone_opensora.backend import compile_cache
from mindone_opensora.base import waiting
from mindone_opensora.base.registry import FAMILIES
from mindone_opensora.cli.commands import COMMANDS
from mindone_opensora.cli.main import main
from mindone_opensora.cli.usual import USUAL
from mindone_opensora.config.aliases import ALIASES
from mindone_opensora.config.load import find_config, options_of
from mindone_opensora.config.preparation import PrepareConfig
from mindone_opensora.config.sampling import SampleConfig
from mindone_opensora.config.tools import EvaluateConfig
from mindone_opensora.data.aspect import image_size
from mindone_opensora.sampling import files

SCHEMAS = [SampleConfig, EvaluateConfig, PrepareConfig, *(FAMILIES[name].options for name in FAMILIES.built_in)]


def help_of(capsys, *words):
    with pytest.raises(SystemExit):
        main(list(words))
    return capsys.readouterr().out


@pytest.mark.parametrize("command", COMMANDS)
def test_help_is_short_and_has_an_example_whose_flags_exist(command, capsys):
    example = shlex.split(USUAL[command].example)
    config = example[example.index("-c") :][:2] if "-c" in example else []
    usual, whole = help_of(capsys, command, "--help"), help_of(capsys, command, *config, "--help-all")
    assert len(usual.splitlines()) <= 60 and USUAL[command].example in usual
    assert all(
        f"{word} " in whole.partition("example:")[0].replace("\n", " ")
        for word in example
        if word.startswith("--") and word != "--prompt"
    )
    known = {name for schema in SCHEMAS for name in options_of(schema)}
    assert all(f"--{name} " in usual or name in known for name in USUAL[command].options.split())
    assert not config or find_config(config[1]).is_file()


def test_help_all_shows_what_help_leaves_out(capsys):
    assert "--ema_decay" in help_of(capsys, "train", "--help-all") and "--ema_decay" not in help_of(
        capsys, "train", "-h"
    )


def printed(script, command, line, *more):
    return yaml.safe_load(script(command, f"--print_config {line}", *more).out)


def test_other_trainers_names_work_as_flags_and_in_configs(script, tmp_path):
    (tmp_path / "a.yaml").write_text("optimizer: {learning_rate: 0.25}\nmax_train_steps: 7\n")
    for given in (["--lr", 0.25, "--max_train_steps", 7], ["-c", tmp_path / "a.yaml"]):
        config = printed(script, "train", "", *given)
        assert (config["optimizer"]["start_learning_rate"], config["run"]["train_steps"]) == (0.25, 7)
    config = printed(script, "sample", "--steps 9 --prompt", "a cat", "--prompt", "a dog")["sampling"]
    assert (config["captions"], config["sampling_steps"]) == (["a cat", "a dog"], 9)
    known = {name for schema in SCHEMAS for name in options_of(schema)}
    assert {name for names in ALIASES.values() for name in names} <= known


@pytest.mark.parametrize("family", ["opensora-v1-2", "opensora-v1-1", "cogvideox", "wan"])
@pytest.mark.parametrize("targets", ["--lora_targets", "--target_modules"])
def test_a_loras_flags_are_the_same_for_every_family(script, family, targets):
    config = printed(script, "train", f"--family {family} --lora_rank 4 --lora_alpha 2 {targets} a b")
    adapters = FAMILIES[family].options.model_validate(config).adapters()
    assert (adapters.lora_rank, adapters.lora_alpha, adapters.lora_targets) == (4, 2, ["a", "b"])


@pytest.mark.parametrize("setting", ["teacache_threshold: 0.1", "teacache_polynomial: [1, 0]", "computed_steps: [0]"])
@pytest.mark.parametrize("form", ["{}", "reuse: {{{}}}"])
@pytest.mark.parametrize("command", ["sample", "scripts/inference.py"])
def test_step_reuse_in_a_config_names_its_replacement(script, tmp_path, command, form, setting):
    (tmp_path / "a.yaml").write_text(form.format(setting))
    assert "--fast" in script(command, "--print_config -c", tmp_path / "a.yaml", status=2).err


@pytest.mark.parametrize("name", ["image", "input_image", "start_image", "first_frame", "first-frame", "init_image"])
def test_other_tools_names_for_a_given_picture_lead_to_reference_path(script, name):
    assert "'--reference_path'" in script("sample", f"--{name} a.png", status=2).err


@pytest.mark.parametrize("family", ["cogvideox", "wan"])
@pytest.mark.parametrize("name", ["text_embed_folder", "vae_latent_folder"])
def test_the_old_ports_files_are_refused_by_the_families_that_it_lacked(script, family, name):
    error = script("train", f"--family {family} --{name} old", status=2).err
    assert name in error and "this family cannot use the old port's files; set cache_folder" in error


def test_the_letter_case_of_a_choice_does_not_matter(script, tmp_path):
    settings = "family: OpenSora-V1-2\npreset: TINY\ndevice_target: cpu\nuse_recompute: Auto\n"
    (tmp_path / "loud.yaml").write_text(settings + "max_device_memory: 55gb\ntrackers: [SwanLab]\n")
    plain = "--preset tiny --device_target CPU --use_recompute auto --max_device_memory 55GB --trackers swanlab"
    assert printed(script, "train", "-c", tmp_path / "loud.yaml") == printed(script, "train", plain)
    assert image_size("720P", "9:16") == (720, 1280)
    assert "absent" in script("convert", "--to SafeTensors", tmp_path / "absent", tmp_path / "b", status=2).err


def test_every_count_that_costs_memory_or_time_has_a_limit():
    """The others are intervals, or are capped by the data, the job or the picture."""
    free = """seed train_steps log_interval ckpt_save_steps ckpt_save_epochs ckpt_max_keep val_steps val_epochs
    disc_start warmup_steps decay_steps scale_window max_skipped_updates max_bad_clips views_per_clip val_batches
    val_videos sequence_parallel_shards vae_tile_size vae_micro_batch_size guidance_channels condition_frame_length
    new_branch_layers align tile_size tile_frames batch_size epochs"""  # the last two are checked with the job
    fields = {name: each.field for schema in SCHEMAS for name, each in options_of(schema).items()}
    counts = {name: field for name, field in fields.items() if int in (field.annotation, *get_args(field.annotation))}
    assert {name for name, field in counts.items() if "Le(" not in repr(field.metadata)} <= set(free.split())


@pytest.mark.parametrize(
    ("command", "line", "message"),
    [
        ("sample", "--captions a --num_samples 1000000000", "less than or equal to 1000000"),
        ("train", "--gradient_accumulation_steps 1000000000", "less than or equal to 65536"),
        ("train", "--csv_path a --output_path b --epochs 1000000000", "the limit is 1,000,000"),
        ("plan", "-c opensora-v1-2/tiny --cards 1000000000", "The limit is 65,536"),
    ],
)
def test_a_count_beyond_its_limit_is_refused(script, command, line, message):
    assert message in script(command, line, status=2).err


@pytest.mark.parametrize("line", ["sample --captions a", "train --csv_path a --train_steps 1", "evaluate run"])
@pytest.mark.parametrize("inside", ["", "below"])
def test_a_file_as_output_path_is_told_to_be_a_folder(script, tmp_path, line, inside):
    (tmp_path / "afile").write_text("mine")
    command, _, rest = line.partition(" ")
    assert (
        "afile is a file, and output_path needs a folder"
        in script(command, f"{rest} --output_path", tmp_path / "afile" / inside, status=2).err
    )


@contextmanager
def files_up_to(size):
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limit[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)


@pytest.mark.parametrize(
    ("size", "kind"), [(0, "json"), (200, "npy"), (200, "safetensors"), (200, "mp4"), (200, "png")]
)
def test_a_sample_that_cannot_be_written_leaves_nothing_and_names_the_file(tmp_path, size, kind):
    noise = np.random.default_rng(0).integers(0, 255, (3, 32, 32, 3), np.uint8)
    noise[2] = 0  # this frame's file fits
    with pytest.raises(Exception, match=rf"000-a(-\d+)?\.{kind}"), files_up_to(size):
        stem = files.reserve_stem(tmp_path, "000-a", {})
        if kind in ("mp4", "png"):
            files.write_video(stem, noise, kind, 8)
        files.write_latents(stem, noise.astype(np.float32), to_keep=kind == "npy")
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


@pytest.mark.parametrize("fault", ["full", "absent"])
def test_a_compile_cache_that_cannot_be_copied_only_warns(tmp_path, monkeypatch, caplog, fault):
    cache, seen = compile_cache.CompileCache(tmp_path / "kept", {}, bool), []

    def compile_once():
        monkeypatch.setattr(compile_cache, "_uses", iter([0]))
        with compile_cache.cached_compilation(cache, True):
            seen.append(folder := compile_cache.os.environ.get("MS_COMPILER_CACHE_PATH"))
            if folder:
                compile_cache.Path(folder).mkdir()
                compile_cache.Path(folder, "graph").write_bytes(bytes(5000))

    compile_once()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent") if fault == "absent" else None)
    with files_up_to(1000):
        compile_once()
    assert seen[0] and seen[1] is None and "Compiling anew" in caplog.text
    assert len(list(cache.folder.iterdir())) == 1


def test_a_pause_is_named_and_short_work_is_not(monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    with waiting.doing("Blinking"):
        pass
    monkeypatch.setattr(waiting, "_PATIENCE", 0)
    with waiting.doing("Loading"):
        while not caplog.text:
            time.sleep(0.01)
    assert caplog.messages == ["Loading..."]


def test_the_time_that_remains_leaves_out_compilation(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("tqdm.std.time", lambda: now[0])
    with waiting.ProgressBar(total=100, mininterval=1) as bar:
        for seconds in (600, 2, 2, 300, 2):
            now[0] += seconds
            if seconds > 100:
                waiting.note_compilation(None)
            bar.update()
        assert bar.n == 5 and bar.format_dict["rate"] == pytest.approx(0.5)


def test_plan_takes_the_job_from_the_table(script, tmp_path):
    rows = "".join(f"{n}.mp4,A cat number {n}.,{60 if n < 64 else 9},720,1280\n" for n in range(70))
    (tmp_path / "t.csv").write_text("path,text,num_frames,height,width\n" + rows)
    line = "-c opensora-v1-2/stage2 --image_size 240 424 --num_frames 51 --batch_size 2 --cards 8 --epochs 100"
    report = json.loads(script("plan", f"--json {line} --csv_path", tmp_path / "t.csv").out)
    job = report["job"]
    assert (job["steps_per_epoch"], job["steps"], list(job["dropped"].values())) == (4, 400, [6])
    assert job["estimated_card_hours"] == pytest.approx(
        8 * 400 * report["buckets"][0]["estimated_seconds"] / 3600, 0.02
    )
    assert job["checkpoint_bytes"] == pytest.approx(16 * 1.21e9, 0.03)
    windows = 2  # of 51 frames, which cover 60
    assert job["estimated_cache_bytes"] == pytest.approx(64 * 2 * (windows * 8 * 15 * 30 * 53 + 5 * 4096), 0.02)
    assert "absent.csv" in script("plan", f"{line} --csv_path absent.csv").err
    assert "card-hours" in script("plan", f"{line} --csv_path", tmp_path / "t.csv").out
