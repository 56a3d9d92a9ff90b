"""Chooses the source files that are held out."""

from collections.abc import Mapping

from mindone_opensora.base.files import value_digest


def _lot(name: str) -> float:
    """From 0 to 1, and the same whatever other files there are."""
    return int(value_digest(name)[:12], 16) / 16**12


def split(clip_counts: Mapping[str, int], fraction: float, earlier: Mapping[str, bool]) -> dict[str, bool]:
    """Whether each source is held out. Those that an earlier run placed stay where they are."""
    held_out = {name: earlier.get(name, _lot(name) < fraction) for name in clip_counts}
    new = [name for name in clip_counts if name not in earlier]
    if len(held_out) == 1 or not fraction:
        return held_out | dict.fromkeys(new, False)
    if new and len(set(held_out.values())) == 1:
        # The lots left one side empty. A new file goes there, and training keeps the most clips.
        to_val = not any(held_out.values())
        sign = 1 if to_val else -1
        held_out[min(new, key=lambda name: (sign * clip_counts[name], _lot(name)))] = to_val
    return held_out
