"""Every old option has a fate, and the migration page lists it."""

import subprocess
import sys
import typing

import pytest
from write_migration_tables import reference

from mindone_opensora.base.errors import UserError
from mindone_opensora.cli.legacy.scripts import SCRIPTS, read_request
from mindone_opensora.cli.legacy.translate import known_options
from tests.old_options import OLD_OPTIONS, ROOT

# Starting points from which each option can show an effect.
LINES = {
    "scripts/train.py": (
        "--model_version v1.2 --clip_grad True --validate True --val_csv_path v --sequence_parallel_shards 2"
    ),
    "scripts/train_vae.py": "--use_real_rec_loss True --use_z_rec_loss True --clip_grad True --mixed_image_ratio 0.5",
    "scripts/inference.py": "--model_version v1.2 --dtype bf16",
}
TWO_VALUES = {bool: ("True", "False"), int: ("1", "7"), float: ("2", "0.25"), str: ("some", "other")}
SPECIAL_VALUES = {
    "bucket_config": ('{"144p": {1: [1.0, 2]}}', '{"240p": {1: [1.0, 2]}}'),
    "mask_ratios": ("{random: 0.1}", "{random: 0.2}"),
    "val_bucket_config": ("{}", "{a: 1}"),
    "resume": ("True", "some/run"),
    "mode": ("0", "1"),
    "betas": ("0.5 0.6", "0.7 0.8"),
    "device_target": ("CPU", "Ascend"),
    "jit_level": ("O0", "O1"),
    "max_device_memory": ("30GB", "55GB"),
    "scheduler": ("constant", "polynomial_decay"),
    "loss_scaler_type": ("static", "dynamic"),
    "sample_method": ("uniform", "logit-normal"),
    "log_level": ("logging.DEBUG", "logging.ERROR"),
    "save_format": ("gif", "mp4"),
    **dict.fromkeys(("dtype", "vae_dtype", "t5_dtype"), ("bf16", "fp32")),
}


@pytest.mark.parametrize("name", OLD_OPTIONS)
def test_the_table_has_exactly_the_old_options(name):
    assert SCRIPTS[name].table.keys() - {"config"} == set(OLD_OPTIONS[name].split())


def outcome(name, line):
    try:
        return read_request(name, line.split() if isinstance(line, str) else line)
    except UserError as error:
        return error


@pytest.mark.parametrize("name", OLD_OPTIONS)
def test_no_option_is_silently_ignored(name, caplog, monkeypatch):
    """Of two values, one changes the settings, or is answered by a line or a refusal that names the option."""
    monkeypatch.setattr("mindone_opensora.cli.legacy.tables.common.rank_count", lambda: 2)
    monkeypatch.setattr("logging.Logger.callHandlers", lambda _, record: caplog.handler.emit(record))
    caplog.set_level("INFO", "mindone_opensora")
    start = LINES.get(name, "").split()
    before, silent = read_request(name, start), []
    for option in OLD_OPTIONS[name].split():
        kind = SCRIPTS[name].table[option].kind
        kind = typing.get_args(kind)[0] if typing.get_origin(kind) is list else kind
        for value in SPECIAL_VALUES.get(option) or TWO_VALUES[str if kind == str | None else kind]:
            caplog.clear()
            after = outcome(name, [*start, f"--{option}", *(value.split() if option == "betas" else [value])])
            said = str(after) if isinstance(after, UserError) else " ".join(caplog.messages)
            assert "does not apply" not in said  # which a misspelt target would lead to
            if option in said or (after != before and not isinstance(after, UserError)):
                break
        else:
            silent.append(option)
    assert not silent


def test_every_option_that_is_said_to_stay_exists():
    for name, entry in SCRIPTS.items():
        kept = {option for option, rule in entry.table.items() if rule.fate.startswith("the same")}
        assert kept <= known_options(entry.schema).keys(), name


def test_the_migration_page_has_the_current_tables():
    assert (ROOT / "docs/migration.md").read_text(encoding="utf-8").endswith(reference())


def test_help_and_printing_import_no_mindspore():
    program = """
import runpy, sys
for path in sys.argv[1:]:
    version = ["--model_version", "v1.2"] if path.endswith(("train.py", "inference.py")) else []
    for sys.argv in ([path, "--help"], [path, "--print_config", *version]):
        try:
            runpy.run_path(path, run_name="__main__")
        except SystemExit as end:
            assert not end.code, path
assert "mindspore" not in sys.modules
"""
    paths = [str(ROOT / name) for name in SCRIPTS]
    printed = subprocess.run([sys.executable, "-c", program, *paths], capture_output=True, text=True, check=False)
    assert printed.returncode == 0, printed.stderr
    assert printed.stdout.count("config_version: 1") == len(SCRIPTS)
    assert all(f"usage: {name} " in printed.stdout for name in SCRIPTS)
