"""Has a released commit make its fixtures: python -m tests.releases.make COMMIT

Run it once for each release. Its folder is never changed afterwards.
"""

import csv
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from tests.releases import recipe
from tests.releases.recipe import FAMILIES, FROM_TWO_RANKS, HERE, RUNS, SAVED_STEP, continuation, run_options
from tests.unit.test_prepare import film, rows

_NOT_KEPT = ("footage", "tensorboard", ".lock", "logs", "continued", "*.html", "*digests-v1.jsonl")


class Release:
    """Runs the commit's own code, in the folder of the fixtures."""

    def __init__(self, commit, scratch):
        self.source, self.folder = scratch / "source", scratch / "fixtures"
        self.source.mkdir()
        self.folder.mkdir()
        archive = subprocess.run(["git", "archive", commit], cwd=HERE.parents[1], capture_output=True, check=True)
        subprocess.run(["tar", "x"], cwd=self.source, input=archive.stdout, check=True)

    def run(self, *words):
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        environment = os.environ | {"PYTHONPATH": str(self.source), "PATH": path, "MS_WORKER_IP": "127.0.0.1"}
        words = list(map(str, words))
        return subprocess.run(
            words, cwd=self.folder, env=environment, stdout=subprocess.PIPE, text=True, check=True
        ).stdout

    def command(self, *words, ranks=1):
        launch = [self.source / "scripts/launch.sh", "--ranks_per_node", ranks] * (ranks > 1)
        return self.run(*launch, "python", "-m", "mindone_opensora", *words)


def list_flags(release):
    calls = []
    every_flag = "--help-all" if "--help-all" in release.command("train", "--help") else "--help"
    for command in re.findall(r"(?m)^  (\w+)", release.command("--help")):
        families = FAMILIES if "--family" in release.command(command, every_flag) else [None]
        calls += [[command, *["--family", family] * bool(family)] for family in families]
    flags = {" ".join(call): recipe.flags_in(release.command(*call, every_flag)) for call in calls}
    for script in sorted([*release.source.glob("scripts/*.py"), *release.source.glob("tools/convert_*.py")]):
        flags[str(script.relative_to(release.source))] = recipe.flags_in(release.run("python", script, "--help"))
    return flags


def print_configs(release):
    for path in sorted(release.source.glob("configs/*/*.yaml")):
        name, command = f"{path.parent.name}/{path.stem}", "sample" if path.stem == "sample" else "train"
        target = release.folder / "configs" / f"{name}.yaml"
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(release.command(command, "-c", name, "--print_config"))


def train(release):
    """Returns the figures of the steps with which the release itself goes on."""
    release.command("cache", *run_options(FROM_TWO_RANKS))
    figures = {}
    for name in RUNS:
        options = run_options(name, "--train_steps", SAVED_STEP, "--output_path", f"runs/{name}")
        ranks = 2 if name == FROM_TWO_RANKS else 1
        release.command("train", *options, "--compile_cache", "False", *["--zero_stage", 2] * (ranks > 1), ranks=ranks)
        release.command("train", *continuation(name, f"continued/{name}"))
        entries = map(json.loads, (release.folder / "continued" / name / "metrics.jsonl").read_text().splitlines())
        figures[name] = [{key: value for key, value in e.items() if not key.endswith("_s")} for e in entries]
    last = release.folder / f"continued/{recipe.EVALUATED}/checkpoints/step-{recipe.LAST_STEP:08d}"
    shutil.copy(last / "ema-00000.safetensors", release.folder / "continued-ema.safetensors")
    release.command("evaluate", f"runs/{recipe.EVALUATED}", *recipe.EVALUATE)
    return figures


def draw_shot(seed):
    """A random pattern that drifts sideways, for two seconds."""
    pattern = np.random.default_rng(seed).integers(40, 220, (6, 16, 3), np.uint8).repeat(8, 0).repeat(8, 1)
    return np.stack([pattern[:, shift : shift + 64] for shift in range(50)])


def prepare_and_edit(release):
    """One row is deleted, one is rewritten and one changes sides, as in a spreadsheet."""
    for number in range(3):
        film(release.folder / f"raw/{number}.mp4", *map(draw_shot, range(3 * number, 3 * number + 3)))
    release.command("prepare", *recipe.PREPARE)
    tables = {side: rows(release.folder / f"prepared/{side}.csv") for side in ("train", "val")}
    del tables["train"][0]
    tables["train"][0]["text"] = "sks In my own words."
    tables["val"].append(tables["train"].pop())
    for side, edited in tables.items():
        with (release.folder / f"prepared/{side}.csv").open("w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, list(edited[0]))
            writer.writeheader()
            writer.writerows(edited)


def make(commit):
    target = HERE / commit
    if target.exists():
        raise SystemExit(f"{target} exists, and a release's fixtures are never made again.")
    with tempfile.TemporaryDirectory(prefix="release-") as scratch:
        release = Release(commit, Path(scratch))
        folder = release.folder
        shutil.copytree(recipe.FOOTAGE, folder / "footage")
        (folder / "table.csv").write_text(recipe.TABLE, encoding="utf-8")
        prepare_and_edit(release)
        (folder / "causalvae.json").write_text(json.dumps(recipe.CAUSAL_VAE))
        (folder / "continued.json").write_text(json.dumps(train(release), indent=1))
        release.command("sample", "--ckpt_path", "runs/opensora-v1-2", *recipe.SAMPLE, "--output_path", "samples")
        shutil.copy(HERE / "program.py", folder)
        release.run("python", "program.py", "runs/opensora-v1-2", "footage/clips/plain.mp4", "program.npz")
        print_configs(release)
        lines = (f"{json.dumps(call)}: {json.dumps(flags)}" for call, flags in list_flags(release).items())
        (folder / "flags.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
        shutil.copytree(folder, target, symlinks=True, ignore=shutil.ignore_patterns(*_NOT_KEPT))


if __name__ == "__main__":
    make(*sys.argv[1:])
