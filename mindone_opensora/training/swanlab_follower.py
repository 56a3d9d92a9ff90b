"""Sends a run's files of metrics to SwanLab until its input, whose one line has the settings, is closed.

SwanLab needs a protobuf that MindSpore refuses. So this script runs in another Python, and imports nothing of ours.
"""

import json
import select
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def follow(paths: list[Path]) -> Iterator[dict[str, Any]]:
    offsets, is_over = dict.fromkeys(paths, 0), False
    while not is_over:
        is_over = bool(select.select([sys.stdin], [], [], 1)[0])
        for path in filter(Path.exists, paths):
            with path.open("rb") as file:
                file.seek(offsets[path])
                while (line := file.readline()).endswith(b"\n"):  # the rest is still being written
                    offsets[path] += len(line)
                    yield json.loads(line)


def main() -> None:
    import swanlab

    run = swanlab.init(**json.loads(sys.stdin.readline()))
    for entry in follow([Path(name) for name in sys.argv[1:]]):
        curves = {name: value for name, value in entry.items() if isinstance(value, float) or name == "slowest_rank"}
        run.log(curves, step=entry["step"])
    run.finish()


if __name__ == "__main__":
    main()
