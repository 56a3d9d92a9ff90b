"""Compares tar shards with a CSV table at start-up: python tools/bench_shards.py [SAMPLES]."""

import argparse
import io
import json
import os
import tarfile
import tempfile
import time
from pathlib import Path

from mindone_opensora.config.data import DataConfig
from mindone_opensora.data.inspection import load_dataset

PER_SHARD = 1000
CAPTION = "A slow pan over a harbour at dusk with boats and gulls and a lighthouse far away"
SIZE = {"num_frames": 120, "height": 720, "width": 1280}


def write_samples(folder: Path, count: int) -> None:
    """The clips are never opened, as their sizes are given."""
    rows = (f"{key:08}.mp4,{CAPTION},{','.join(map(str, SIZE.values()))}\n" for key in range(count))
    (folder / "table.csv").write_text(f"path,text,{','.join(SIZE)}\n{''.join(rows)}")
    fields = {"mp4": b"0", "txt": CAPTION.encode(), "json": json.dumps(SIZE).encode()}
    for first in range(0, count, PER_SHARD):
        with tarfile.open(folder / f"part-{first // PER_SHARD:05}.tar", "w") as shard:
            for key in range(first, min(first + PER_SHARD, count)):
                for field, data in fields.items():
                    member = tarfile.TarInfo(f"{key:08}.{field}")
                    member.size = len(data)
                    shard.addfile(member, io.BytesIO(data))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("samples", nargs="?", type=int, default=100_000)
    count = parser.parse_args().samples
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = folder
        write_samples(Path(folder), count)
        for title, name in (("CSV", "table.csv"), ("shards, new", "part-*.tar"), ("shards, indexed", "part-*.tar")):
            start = time.process_time()
            clips = len(load_dataset(DataConfig(csv_path=f"{folder}/{name}")))
            print(f"{title}: {clips:,} clips in {time.process_time() - start:.2f} CPU s")


if __name__ == "__main__":
    main()
