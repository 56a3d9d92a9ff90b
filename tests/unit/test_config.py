import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from mindone_opensora.base.errors import UserError
from mindone_opensora.base.registry import FAMILIES
from mindone_opensora.cli.commands import COMMANDS
from mindone_opensora.cli.main import main, run
from mindone_opensora.config.data import DataConfig
from mindone_opensora.config.load import options_of, read_layers, resolve, shipped_configs
from mindone_opensora.config.sampling import SampleConfig
from mindone_opensora.config.section import Section
from mindone_opensora.config.tools import DecodeConfig, DoctorConfig, ReconstructConfig
from mindone_opensora.config.yaml_file import parse_yaml, read_yaml
from mindone_opensora.families.opensora.options import OpenSoraConfig, OpenSoraV11Config
from mindone_opensora.families.opensora.vae_loss import TERMS
from tests.flags import overridden
from tests.reference_cases import BUNDLED

CONFIGS = Path(__file__).parents[2] / "configs" / "opensora-v1-2"
TINY = str(CONFIGS / "tiny.yaml")


def printed(capsys, *arguments):
    assert main([*overridden(arguments), "--print_config"]) == 0
    return capsys.readouterr().out


@pytest.mark.parametrize(
    "path", sorted(CONFIGS.parent.glob("*/*.yaml")), ids=lambda path: f"{path.parent.name}/{path.stem}"
)
def test_shipped_configs_print_and_load_again(path, capsys, tmp_path):
    command = "sample" if path.stem == "sample" else "train"
    text = printed(capsys, command, "-c", path)
    (tmp_path / "again.yaml").write_text(text)
    assert printed(capsys, command, "-c", tmp_path / "again.yaml") == text


@pytest.mark.parametrize("stage", ["stage1", "stage2", "stage3"])
def test_stages_hold_the_published_buckets_and_masks(stage):
    published = json.loads((BUNDLED / "data" / "training_presets_v1_2.json").read_text())["stages"][stage]
    expected = OpenSoraConfig(
        data={"bucket_config": published["bucket_config"]}, flow={"mask_ratios": published["mask_ratios"]}
    )
    config = resolve(OpenSoraConfig, read_layers(CONFIGS / f"{stage}.yaml"))
    assert (config.data.bucket_config, config.flow) == (expected.data.bucket_config, expected.flow)
    assert config.optimizer.optim_eps == 1e-15
    assert config.optimizer.warmup_steps == (0 if stage == "stage2" else 1000)


@pytest.mark.parametrize("stage", ["stage1", "stage2", "stage3"])
def test_stages_of_1_1_hold_the_published_buckets_and_masks(stage):
    published = json.loads((BUNDLED / "data" / "training_presets_v1_1.json").read_text())["stages"][stage]
    data = {"bucket_config": published["bucket_config"], "frame_stride": published["frame_interval"]}
    data |= {"small_clips": "drop", "short_clips": "drop"}
    expected = OpenSoraV11Config(data=data, diffusion={"mask_ratios": published["mask_ratios"]})
    config = resolve(OpenSoraV11Config, read_layers(CONFIGS.with_name("opensora-v1-1") / f"{stage}.yaml"))
    assert (config.data, config.diffusion) == (expected.data, expected.diffusion)


def test_only_the_tiny_config_asks_for_random_encoders():
    assert [path.name for path in CONFIGS.glob("*.yaml") if "random:tiny" in path.read_text()] == ["tiny.yaml"]
    assert "random" not in OpenSoraConfig().vae.vae_checkpoint + OpenSoraConfig().text.t5_model_name_or_path


def test_flags_override_the_file_and_the_file_its_base(capsys, tmp_path):
    (tmp_path / "own.yaml").write_text(f"base: {json.dumps(TINY)}\nseed: 7\nrun:\n  train_steps: 5\n")
    flags = ["--train_steps=9", "--betas", "0.5", "0.6", "--use_recompute", "--max_grad_norm", "None"]
    config = parse_yaml(printed(capsys, "train", "-c", tmp_path / "own.yaml", *flags, "--mask_ratios", "{}"), "")
    assert [config["run"][key] for key in ("seed", "train_steps", "use_recompute")] == [7, 9, True]
    assert [config["optimizer"][key] for key in ("betas", "max_grad_norm", "ema_decay")] == [[0.5, 0.6], None, 0.9]
    assert config["flow"]["mask_ratios"] == {"identity": 1.0}


def test_a_length_in_epochs_replaces_the_files_steps_and_home_is_expanded(capsys):
    config = parse_yaml(printed(capsys, "train", "-c", TINY, "--epochs", "2", "--output_path=~/run"), "")["run"]
    assert (config["epochs"], config["train_steps"], config["output_path"]) == (2, None, str(Path.home() / "run"))


def test_running_out_of_memory_gives_one_message(capsys):
    def action():
        raise RuntimeError("Device(id:0) memory isn't enough and alloc failed")

    assert run(action) == 2
    assert "Out of memory" in capsys.readouterr().err


def test_text_stays_text(capsys):
    captions = ["None", "1e5", "yes", "a: b # c", "9:16", "{x}", "007", "猫\n"]
    config = parse_yaml(printed(capsys, "sample", "--captions", *captions, "--output_path", "1.50"), "")
    assert (config["sampling"]["captions"], config["sampling"]["output_path"]) == (captions, "1.50")


def test_yaml_scalars_mean_what_they_look_like():
    assert parse_yaml("[1e-15, 1.e-4, 9:16, 010, 2024-01-01, no, True, None, -3]", "") == [
        *(1e-15, 1e-4, "9:16", "010", "2024-01-01", "no", True, None, -3)
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_saved_on_windows_read_alike(encoding, tmp_path):
    (tmp_path / "c.yaml").write_bytes(Path(TINY).read_text().replace("\n", "\r\n").encode(encoding))
    assert read_yaml(tmp_path / "c.yaml") == read_yaml(Path(TINY))


ALIAS_BOMB = "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("run:\n  train_step: 3", "'train_step' is unknown. Did you mean 'train_steps'"),
        ("optimiser:\n  use_ema: true", "Did you mean 'optimizer'"),
        ("data:\n  seed: 3", "Move it under 'run'"),
        ("seed: 1\nrun:\n  seed: 2", "'seed' is given twice"),
        ("run:\n  seed: 1\n  seed: 2", "line 4: the key 'seed' is given twice"),
        ("run:\n  train_steps: many", "train_steps = 'many' is not valid"),
        ("run:\n  train_steps: true", "train_steps = True is not valid"),
        ("optimizer:\n  start_learning_rate: nan", "start_learning_rate"),
        ("run: 3", "'run' is a section"),
        ("run:\n\tseed: 1", "Indent with spaces"),
        ("family: cogvideo", "the family 'cogvideo' is unknown"),
        ("base: c.yaml", "its own base"),
        ("base: absent.yaml", "Cannot read the config"),
        ("seed: !!python/object/apply:os.getpid []", "could not determine a constructor"),
        ("seed: " + "[" * 5000, "nests deeper"),
        (ALIAS_BOMB, "more than 100000 values"),
        ("seed: &a [*a]", "more than 100000 values"),
        ("#" * 2**20, "larger than 1024 KiB"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_file_gives_one_message(text, message, capsys, tmp_path):
    (tmp_path / "c.yaml").write_text(f"config_version: 1\n{text}\n")
    assert main(["train", "-c", str(tmp_path / "c.yaml")]) == 2
    error = capsys.readouterr().err
    assert message in error and error.count("\n") == 1 and ".yaml" in error


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    (tmp_path / "c.yaml").write_text("config_version: 2\n")
    with pytest.raises(UserError, match="Upgrade"):
        resolve(OpenSoraConfig, read_layers(tmp_path / "c.yaml"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["trian"], "Did you mean 'train'"),
        (["train", "--train_step", "3"], "Did you mean '--train_steps'"),
        (["train", "--zero_stage", "4"], "zero_stage = '4' is not valid"),
        (["train", "--seed"], "--seed"),
        (["train", "--offload_parameters", "True"], "needs zero_stage 3"),
        (["train", "--offload_activations", "True", "--lora_rank", "4"], "attends among all tokens"),
        (["train", "--int8", "True"], "int8 needs lora_rank"),
        (["train", "--preview_size", "0", "32", "32"], "preview_size.0 = '0' is not valid"),
        (["scan"], "TABLE"),
    ],
)
def test_a_bad_command_line_gives_one_message(arguments, message, capsys):
    assert main(arguments) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("schema", [*(family.options for family in FAMILIES.values()), SampleConfig])
def test_option_names_are_unique_and_described(schema):
    sections = [type(field.default) for field in schema.model_fields.values() if isinstance(field.default, Section)]
    count = sum(len(section.model_fields) for section in sections) + len(schema.model_fields) - len(sections)
    assert len(options_of(schema)) == count
    assert all(option.field.description for option in options_of(schema).values())


@pytest.mark.parametrize(
    "schema",
    [
        *(family.options for family in FAMILIES.values()),
        DecodeConfig,
        ReconstructConfig,
        DoctorConfig,
    ],
)
def test_every_option_is_read_outside_the_config(schema):
    package = CONFIGS.parents[1] / "mindone_opensora"
    readers = (path for path in package.rglob("*.py") if path.relative_to(package).parts[0] not in ("config", "cli"))
    read = set(re.findall(r'[."](\w+)', "".join(path.read_text() for path in readers)))
    # Read under a built name, or by the config itself.
    read |= {f"val_{name}" for name in DataConfig.model_fields} | {f"{term}_loss_weight" for term in TERMS}
    assert options_of(schema).keys() - read <= {
        "config_version",
        "train_resolution",
        "dataset_config",
        "size_buckets",
        "initial_lora_strength",
        "base_lora_strength",
        "pretrained_model_path_2",
    }


@pytest.mark.parametrize(
    ("command", "option"),
    [("train -c causalvae/tiny", "num_eval_timesteps 3"), ("decode", "dynamic_shapes 1"), ("doctor", "dynamic_shapes")],
)
def test_an_option_without_effect_is_hidden_and_refused(command, option, capsys):
    assert main(f"{command} --{option}".split()) == 2
    assert "would have no effect" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        main([*command.split(), "--help"])
    assert option.split()[0] not in capsys.readouterr().out


def test_help_and_config_errors_need_no_mindspore():
    lines = {f"{name} --help": f"usage: mindone-opensora {name}" for name in COMMANDS}
    lines |= {"train --sed 1": "--seed", "train -c cogvideox/5b-lora": "csv_path is not set", "sample": "no prompt"}
    lines |= {"cache --csv_path a": "cache_folder is not set", "reconstruct": "--csv_path", "report .": "no metrics"}
    program = """
import contextlib, sys
from mindone_opensora.cli.main import main
sys.stderr = sys.stdout
for line in sys.argv[1:]:
    with contextlib.suppress(SystemExit):
        main(line.split())
    print("mindspore" in sys.modules, end="\\0")
"""
    printed = subprocess.run([sys.executable, "-c", program, *lines], capture_output=True, text=True, check=True).stdout
    for expected, answer in zip(lines.values(), printed.split("\0")[:-1], strict=True):
        assert expected in answer and answer.endswith("False")


@pytest.mark.parametrize("encoding", ["ascii", "latin-1"])
def test_a_printed_config_is_utf8_in_any_locale(encoding):
    command = [sys.executable, "-m", "mindone_opensora", "sample", "--captions", "café 海边", "--print_config"]
    printed = subprocess.run(command, env=os.environ | {"PYTHONIOENCODING": encoding}, capture_output=True, check=True)
    assert "café 海边" in printed.stdout.decode("utf-8")


@pytest.mark.parametrize("name", shipped_configs())
def test_a_shipped_config_has_a_name_and_can_be_a_base(name, script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.yaml").write_text(f"base: {name}\n")
    command = "sample" if name.endswith("sample") else "train"
    by_path = script(command, "--print_config -c", CONFIGS.parent / f"{name}.yaml").out
    assert [script(command, f"--print_config -c {given}").out for given in (name, "mine.yaml")] == [by_path] * 2


def test_a_file_wins_over_a_name_and_an_unknown_name_gets_the_choices(script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert len(shipped_configs()) == len(list(CONFIGS.parent.rglob("*.yaml"))) > 20
    error = script("train", "-c cogvideox/5b-lorra", status=2).err
    assert "Did you mean 'cogvideox/5b-lora'" in error and "cogvideox/2b-sft" in error
    assert "Cannot read" in script("train", "-c causalvae/tiny.yaml", status=2).err
    Path("causalvae").mkdir()
    Path("causalvae/tiny").write_text("config_version: 1\nseed: 77\n")
    assert "seed: 77" in script("train", "--print_config -c causalvae/tiny").out
