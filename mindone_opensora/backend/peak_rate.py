"""The most arithmetic that a card's matrix units can do, by CANN's own description of the chip."""

import logging
import math
import os
import re
from pathlib import Path

from mindone_opensora.backend import card, device

log = logging.getLogger(__name__)

_FOLDERS = ("data/platform_config", "*/data/platform_config")  # its place differs among CANN's versions
_FACTORS = ("ai_core_cnt", "cube_freq", "cube_m_size", "cube_n_size", "cube_k_size")


def described_flops(home: Path, chip: str) -> float | None:
    """In each cycle, each core multiplies and adds a block of m x n x k. The frequency is in MHz."""
    for path in (path for folder in _FOLDERS for path in sorted(home.glob(f"{folder}/{chip}.ini"))):
        text = path.read_text(errors="replace")
        found = [re.search(rf"(?m)^{name}\s*=\s*([1-9]\d*)\s*$", text) for name in _FACTORS]
        if all(found):
            return 2e6 * math.prod(int(match[1]) for match in found if match)
    return None


def peak_flops() -> float | None:
    """Per second, in bf16 or fp16. None for a CPU, whose peak is not known."""
    if device.current() != "Ascend":
        return None
    home = os.environ.get("ASCEND_HOME_PATH")
    if not (flops := described_flops(Path(home), card.chip()) if home else None):
        log.info("No utilisation is logged, as ASCEND_HOME_PATH leads to no description of the %s.", card.chip())
    return flops
