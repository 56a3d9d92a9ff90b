"""Keeps the CPU's convolutions off oneDNN's reference kernel.

With AVX-512, oneDNN 3.10 hands MindSpore's channels-first convolutions to that kernel, which is about a hundred
times slower than the one it takes with AVX2. It reads its limit once, when the first operator runs.
"""

import os
import platform

_LIMIT = "ONEDNN_MAX_CPU_ISA"
_OURS_TO_SET = platform.machine() == "x86_64" and _LIMIT not in os.environ


def favour_convolutions() -> None:
    if _OURS_TO_SET:
        os.environ[_LIMIT] = "AVX2"


def favour_products() -> None:
    """Lift the limit, for a process that will not convolve: AVX-512 nearly doubles the rate of matrix products."""
    if _OURS_TO_SET:
        os.environ.pop(_LIMIT, None)
