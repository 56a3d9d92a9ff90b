"""Runs the CPU commands of docs/walkthrough.md as they stand, in an empty folder."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

from mindone_opensora import read_clip
from mindone_opensora.training.metrics import VALIDATION_FILE, read_metrics
from tests.pages import REPOSITORY, examples, walkthrough, write_walkthrough_files
from tests.unit.test_prepare import REAL


def test_the_commands_for_a_card_are_valid(script, capsys):
    for words in walkthrough("NPU"):
        if "mindone-opensora" in words:
            name, *arguments = words[words.index("mindone-opensora") + 1 :]
            with pytest.raises(SystemExit):
                script(name, "", *arguments, "--help-all")
            known = capsys.readouterr().out + "--prompt --lr "
            assert all(f"{word} " in known.replace("\n", " ") for word in arguments if word.startswith("--"))


def test_the_cards_config_trains_on_what_prepare_keeps(script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(REAL, "footage")
    commands = {words[words.index("mindone-opensora") + 1]: words for words in walkthrough("NPU")}
    config = commands["train"][commands["train"].index("-c") + 1]
    assert config in commands["prepare"]
    script("prepare", "", *commands["prepare"][2:])
    counts = []
    for table in ("data/train.csv", "data/val.csv"):
        report = json.loads(script("scan", f"{table} --json -c {config}").out)
        counts.append(sum(clip["usable"] for clip in report["clips"]))
        assert report["plan"]["footage_share"] >= 0.9 and not report["plan"]["dropped"]
    assert counts == [6, 1]


@pytest.mark.slow
def test_the_commands_for_a_cpu_run(script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_walkthrough_files(tmp_path)
    for first, *words in walkthrough("CPU"):
        if first == "mindone-opensora":
            script(words[0], "", *words[1:])
        elif first != "pip":  # the tests' environment has that package
            subprocess.run([sys.executable if first == "python" else first, *words], check=True)
    run = tmp_path / "outputs/lora"
    during = {entry["step"]: entry["val_loss"] for entry in read_metrics(run / VALIDATION_FILE)}
    results = json.loads((run / "evaluation/evaluation.json").read_text())["results"]
    assert list(during) == [0, 10, 20] and len(set(during.values())) == 3
    # The run has an EMA, so this holds only if it validates the weights that are sampled.
    assert [result["loss"] for result in results] == pytest.approx(
        [during[result["step"]] for result in results], rel=1e-5
    )
    assert (run / "best").resolve().name == f"step-{min(list(during)[1:], key=during.get):08d}"
    assert np.ptp(read_clip(next(tmp_path.glob("outputs/samples/*.mp4")))) > 0
    assert (run / "loras/lora-step00000020.safetensors").is_file()
    (record,) = (json.loads(path.read_text()) for path in tmp_path.glob("outputs/quick/*.json"))
    assert (record["computed_steps"], record["guidance"], record["schedule"]) == (4, 1, "student")
    assert {"1x32x64", "9x32x64"} == {entry["bucket"] for entry in read_metrics(run / "metrics.jsonl")}


@pytest.mark.parametrize(
    "page", sorted(REPOSITORY.glob("*.zh.md")) + sorted(REPOSITORY.glob("docs/*.zh.md")), ids=lambda p: p.name
)
def test_a_chinese_page_has_the_commands_of_its_english_one(page):
    assert examples(page) == examples(str(page).replace(".zh.md", ".md")) != []
