"""Times the search for duplicates on made-up clips: python tools/bench_duplicates.py [--clips 10000 100000 1000000]

The baseline looks each clip up among all others, without sorting them into neighbourhoods first. One clip in twenty is
a copy that differs by up to the whole distance. The hashes are uneven as those of pictures are: low frequencies are
the strongest, all pictures share some of their layout, and a clip's three frames are alike.
"""

import argparse
import time
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import numpy as np

from mindone_opensora.config.preparation import FiltersConfig
from mindone_opensora.preparation import clips as searching
from mindone_opensora.preparation.clips import Clip
from mindone_opensora.preparation.duplicates import HASH_BITS
from mindone_opensora.preparation.footage import Footage

BATCH = 10_000


def made_hashes(count: int, random: np.random.Generator) -> list[int]:
    strength = 1 / (1 + np.hypot(*np.indices((8, 8))).ravel()) ** 1.5
    layout, hashes = 0.5 * random.normal(size=64), []
    layout[0] = 100  # the mean brightness
    for size in np.diff([*range(0, count, BATCH), count]):
        change = random.random((size, 1, 1)) * random.normal(size=(size, 3, 64))
        frequencies = strength * (layout + random.normal(size=(size, 1, 64)) + change)
        bits = frequencies > np.median(frequencies, 2, keepdims=True)
        hashes += [int.from_bytes(row.tobytes(), "little") for row in np.packbits(bits.reshape(size, -1), 1)]
    return hashes


def made_clips(count: int, copies: int, distance: int) -> list[Clip]:
    """The copies come last."""
    random = np.random.default_rng(0)
    hashes = made_hashes(count - copies, random)
    for original in random.integers(count - copies, size=copies):
        flips = random.choice(HASH_BITS, random.integers(distance + 1), replace=False)
        hashes.append(hashes[original] ^ sum(1 << bit for bit in flips.tolist()))
    footage = Footage(Path("clip.mp4"), "clip.mp4", None)
    return [
        Clip(footage, scene, 0, 1, None, (25, 720, 1280), 25, {}, value, None, footage.path, [])
        for scene, value in enumerate(hashes)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clips", type=int, nargs="+", default=[10_000, 100_000, 1_000_000])
    parser.add_argument("--distance", type=int, default=FiltersConfig().duplicate_distance)
    parser.add_argument("--without_baseline", action="store_true", help="It takes minutes for a million clips.")
    options = parser.parse_args()
    as_one = mock.patch.object(searching, "neighbourhoods", lambda hashes, _: [range(len(hashes))])
    for count in options.clips:
        for name, search in (("ours", nullcontext()), ("baseline", as_one))[: 2 - options.without_baseline]:
            copies = count // 20
            clips, began = made_clips(count, copies, options.distance), time.process_time()
            with search:
                searching.drop_duplicates(clips, FiltersConfig(duplicate_distance=options.distance), (), ())
            seconds, missed = time.process_time() - began, sum(not clip.reason for clip in clips[-copies:])
            print(
                f"{count:,} clips, {name}: {seconds:.1f} CPU s, {seconds / count * 1e6:.0f} us a clip; "
                f"{missed:,} of {copies:,} copies missed",
                flush=True,
            )


if __name__ == "__main__":
    main()
