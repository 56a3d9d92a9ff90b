"""Measures the figures in docs/performance.md: python tools/bench_data.py [plan] [idle] [read] [memory] [text]."""

import argparse
import json
import multiprocessing
import os
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path

import av
import cv2
import numpy as np

from mindone_opensora.config.data import DataConfig
from mindone_opensora.data.batching import Batcher, Cursor, Update
from mindone_opensora.data.cache.entries import CacheKey, Entry, pack
from mindone_opensora.data.costs import DIVIDED_ATTENTION
from mindone_opensora.data.dataset import Dataset
from mindone_opensora.data.inspection import load_dataset
from mindone_opensora.data.windows import View, read_window

PRESETS = Path(__file__).parents[1] / "tests/reference/data/training_presets_v1_2.json"
STAGES = {name: stage["bucket_config"] for name, stage in json.loads(PRESETS.read_text())["stages"].items()}
CLIP_FRAMES = 720
WINDOW = (51, 360, 640)


def made_up_sizes(count: int) -> np.ndarray:
    """20% images, lengths log-normal around 180 frames, and 360p, 720p and 1080p sources, a quarter upright."""
    rng = np.random.default_rng(0)
    frames = np.where(rng.random(count) < 0.2, 1, rng.lognormal(np.log(180), 0.7, count).astype(int) + 1)
    sides = np.array([(360, 640), (720, 1280), (1080, 1920)])[rng.integers(3, size=count)]
    return np.column_stack([frames, np.where(rng.random((count, 1)) < 0.25, sides[:, ::-1], sides)]).astype(np.int32)


def first_epoch(batcher: Batcher) -> list[Update]:
    return [update for _, update in zip(range(batcher.updates_in_epoch(0)), batcher.updates(Cursor()), strict=False)]


def write_table(path: Path, rows: int) -> None:
    caption = '"A slow pan over a harbour at dusk, with boats, gulls and a lighthouse far away, number {}"'
    with path.open("w") as file:
        file.write("path,text,num_frames,height,width\n")
        for row, size in enumerate(made_up_sizes(rows)):
            file.write(f"clips/{row:08}.mp4,{caption.format(row)},{size[0]},{size[1]},{size[2]}\n")


def plan_table(table: Path) -> str:
    config = DataConfig(csv_path=str(table), bucket_config=STAGES["stage2"])
    start = time.process_time()
    dataset = load_dataset(config)
    loaded = time.process_time()
    next(Batcher(dataset, config, seed=0, group=64).updates(Cursor()))
    planned = time.process_time()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    return f"reading {loaded - start:.1f} + planning {planned - loaded:.2f} CPU s, peak {peak:.2f} GB"


def plan(folder: Path) -> None:
    for rows in (1_000_000, 10_000_000):
        # A new process for each call, so that the peak memory is its own.
        for call in ((write_table, folder / "table.csv", rows), (plan_table, folder / "table.csv")):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                result = process.submit(*call).result()
        print(f"plan: {rows:,} rows: {result}")


def idle(folder: Path) -> None:
    sizes = made_up_sizes(60_000)
    dataset = Dataset(folder, [""] * len(sizes), [""] * len(sizes), sizes)
    for ranks in (8, 64):
        for stage, buckets in STAGES.items():
            updates = first_epoch(Batcher(dataset, DataConfig(bucket_config=buckets), seed=0, group=ranks))
            costs = np.array(
                [[DIVIDED_ATTENTION.cost(m.bucket) * len(m.clips) for m in u.micro_batches] for u in updates]
            )
            shuffled = np.random.default_rng(0).permutation(costs.ravel()).reshape(costs.shape)
            ours, random = (1 - c.mean(axis=1).sum() / c.max(axis=1).sum() for c in (costs, shuffled))
            print(f"idle: {ranks} ranks, {stage}: {ours:.2%}; in random order {random:.1%}")


@cache
def long_clip(folder: Path) -> Path:
    """30 s of a panning texture in 1080p H.264, with B-frames and a keyframe every 120 frames."""
    texture = cv2.resize(np.random.default_rng(0).integers(256, size=(140, 420, 3), dtype=np.uint8), (3400, 1080))
    with av.open(str(folder / "long.mp4"), "w") as container:
        stream = container.add_stream("libx264", rate=24, options={"preset": "veryfast", "g": "120"})
        stream.height, stream.width, stream.pix_fmt = 1080, 1920, "yuv420p"
        for index in range(CLIP_FRAMES):
            pixels = np.ascontiguousarray(texture[:, 2 * index : 2 * index + 1920])
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode())
    return folder / "long.mp4"


def window_starts(count: int) -> list[int]:
    return np.random.default_rng(0).integers(CLIP_FRAMES - WINDOW[0], size=count).tolist()


def our_window(clip: Path, start: int) -> np.ndarray:
    return read_window(clip, View(WINDOW, start, 1, "resize_crop", "av")).values


def decord_window(clip: Path, start: int) -> np.ndarray:
    import decord

    frames = decord.VideoReader(str(clip)).get_batch(range(start, start + WINDOW[0])).asnumpy()
    return np.stack([cv2.resize(frame, (WINDOW[2], WINDOW[1])) for frame in frames])


def read(folder: Path) -> None:
    clip, starts = long_clip(folder), window_starts(20)
    seconds = {reader: np.zeros(2) for reader in (our_window, decord_window)}
    for start in starts:
        windows = []
        for reader, total in seconds.items():  # in turn, so that other load on the machine falls on both
            before = np.array([time.perf_counter(), time.process_time()])
            windows.append(reader(clip, start))
            total += np.array([time.perf_counter(), time.process_time()]) - before
        if cv2.absdiff(*(window.reshape(WINDOW[0], -1) for window in windows)).mean() > 1:
            raise SystemExit("The two readers gave different frames.")
    for reader, total in seconds.items():
        print(f"read: {reader.__name__}: {total[0] / len(starts):.3f} s, {total[1] / len(starts):.3f} CPU s per window")


def memory(folder: Path) -> None:
    clip, resident = long_clip(folder), []
    for start in window_starts(500):
        our_window(clip, start)
        resident.append(int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6)
    print(
        "memory: most MB resident in each 100 reads:", *(round(max(part)) for part in np.split(np.array(resident), 5))
    )


def text(folder: Path) -> None:
    key = CacheKey("text", "a caption", "an encoder")
    packed = pack(key, Entry(np.random.default_rng(0).standard_normal((40, 4096), np.float32), {}), may_round=True)
    print(f"text: 40 tokens of 4096 channels take {len(packed.data) / 1e6:.3f} MB")


def main() -> None:
    benchmarks: dict[str, Callable[[Path], None]] = {run.__name__: run for run in (plan, idle, read, memory, text)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(benchmarks))
    names = parser.parse_args().names
    if unknown := set(names) - set(benchmarks):
        parser.error(f"unknown benchmarks: {', '.join(sorted(unknown))}")
    cv2.setNumThreads(1)  # as in a decoding process
    with tempfile.TemporaryDirectory() as folder:
        for name in names:
            benchmarks[name](Path(folder))


if __name__ == "__main__":
    main()
