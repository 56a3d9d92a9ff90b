"""Measures the start of one rank of 64 from a made-up cache: python tools/bench_cache.py [CLIPS ...].

The cache is a tiny Wan model's, and has an embedding and a posterior for each clip. Each measurement is a new process,
and counts from its start. The baseline only reads the same table from a CSV file and plans an epoch, with no cache.
"""

import argparse
import csv
import hashlib
import multiprocessing
import resource
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import fields
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

from mindone_opensora.backend import device
from mindone_opensora.base.rng import generator
from mindone_opensora.config.load import Layer, read_layers, resolve_training
from mindone_opensora.data.batching import Batcher, Cursor
from mindone_opensora.data.cache import Contents
from mindone_opensora.data.cache.entries import Entry
from mindone_opensora.data.cache.tables import with_recorded_table
from mindone_opensora.data.dataset import Dataset
from mindone_opensora.data.losses import load_training_set
from mindone_opensora.parallel.topology import ALONE, Group, Topology
from mindone_opensora.training import cached, resume
from mindone_opensora.training.build import outline_run
from mindone_opensora.training.objectives.denoising import Denoising

RANKS = 64
CAPTION_WORDS = 55  # about 400 characters, as a captioning model writes
SIZES = {"bucket_config": None, "image_size": [16, 16], "num_frames": 5, "views_per_clip": 1, "target_fps": None}


class MadeUp(Dataset):
    """Clips without files."""

    def stamps(self, clips: Sequence[int]) -> list[str | None]:
        return ["made up"] * len(clips)

    def content_digest(self, clip: int) -> str:
        return hashlib.sha256(self.names[clip].encode()).hexdigest()


def config_of(folder: Path, **changes: Any) -> Any:
    settings = SIZES | {"cache_folder": str(folder / "cache"), "output_path": str(folder / "run"), **changes}
    return resolve_training([*read_layers("wan/tiny-t2v"), Layer("The benchmark", settings)])


def write_table(path: Path, clips: int) -> None:
    rng = np.random.default_rng(0)
    words = np.array(["".join(rng.choice(list("etaoinshrdlu"), 3 + number % 7)) for number in range(5000)], object)
    with path.open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["path", "text", "num_frames", "height", "width"])
        for row in range(clips):
            caption = " ".join(words[rng.integers(len(words), size=CAPTION_WORDS)])
            table.writerow([f"clips/{row // 1000:04}/{row:08}.mp4", caption, 20 + row % 500, 720, 1280])


def write_made_up(dataset: Dataset, config: Any, cache: Any, *, text: Any, video: Any, **_: Any) -> None:
    """Stand in for `fill_cache`, with one writer for each rank and the same values in every entry."""
    contents = Contents(cache, dataset, config, (text.digest, video.digest))
    contents.claim()
    cache.record_encoder("text", text)
    cache.record_encoder("latent", video)
    embedding = Entry(text.encode(["a"])[0], {})
    latents = Entry(video.encode(np.zeros((1, 5, 16, 16, 3), np.uint8))[0], {"fps": 16.0, "source_frames": 20})
    with ExitStack() as stack:
        writers = [stack.enter_context(contents.store.writer()) for _ in range(RANKS)]
        writers[0].write(contents.keys.text_key(""), embedding)
        for clip, _, key in contents.keys.views():
            writers[clip % RANKS].write(key, latents)
            writers[clip % RANKS].write(contents.keys.text_key(dataset.caption(clip)), embedding)


def make(folder: Path, clips: int) -> None:
    write_table(folder / "table.csv", clips)
    config = config_of(folder, csv_path=str(folder / "table.csv"))
    device.start(config.runtime)
    table = load_training_set(config)
    dataset = MadeUp(**{field.name: getattr(table, field.name) for field in fields(table)})
    with (
        patch.object(cached, "fill_cache", write_made_up),
        patch("mindone_opensora.data.cache.footage.file_corrections", return_value={}),
    ):
        cached.fill(Denoising(config).model, dataset, config, ALONE)


def cost() -> str:
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return f"{usage.ru_utime + usage.ru_stime:.1f} CPU s, {usage.ru_maxrss / 2**20:.2f} GiB"


def read_csv(folder: Path) -> str:
    config = config_of(folder, csv_path=str(folder / "table.csv"))
    next(Batcher(load_training_set(config), config.data, 0, RANKS).updates(Cursor()))
    return cost()


def first_batch(folder: Path) -> str:
    """Do what rank 0, which has the most to do, does in `train` before and after it loads the network."""
    config = with_recorded_table(config_of(folder))
    device.start(config.runtime)
    outline = outline_run(config, None, Topology(Group("world", RANKS, 0)), unvalidated=False)
    assert outline
    outline.objective.check_inputs(outline.dataset)
    resume.identity(config, outline.dataset)
    outline.objective.build(outline.shapes, False, ALONE)
    with outline.objective.open_loader(outline.dataset, config.data, config.run.seed) as loader:
        batch = next(loader.load(next(outline.batcher.updates(Cursor())).micro_batches[:1]))
        assert outline.objective.prepare(batch, generator(0, "benchmark")) and not batch.failures
    return cost()


def in_new_process(function: Callable, *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clips", nargs="*", type=int, default=[10_000, 100_000, 1_000_000])
    for clips in parser.parse_args().clips:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            in_new_process(make, folder, clips)
            baseline = in_new_process(read_csv, folder)
            (folder / "table.csv").unlink()
            files = sum(path.is_file() for path in (folder / "cache").rglob("*"))
            ours = in_new_process(first_batch, folder)
            print(f"{clips:,} clips in {files} files: first batch after {ours}; baseline {baseline}", flush=True)


if __name__ == "__main__":
    main()
