"""Which card and which software are installed, and whether they suit each other and the job."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import mindspore as ms
from mindspore._c_expression import MSContext

from mindone_opensora.backend import device
from mindone_opensora.base.errors import UserError
from mindone_opensora.base.files import file_digest, value_digest
from mindone_opensora.config.schema import RuntimeConfig

CANN_MODULES = {"tbe", "te", "te_fusion"}  # its compiler, which set_env.sh puts on PYTHONPATH
# What that compiler imports and CANN does not bring, by module. MindSpore itself brings NumPy and protobuf.
_COMPILER_NEEDS = {name: name for name in ("decorator", "sympy", "cffi", "psutil", "scipy")}
_COMPILER_NEEDS |= {"attr": "attrs", "absl": "absl-py", "yaml": "pyyaml"}
# MindSpore reads the first. CANN 9 describes each of its components under share/info.
_VERSION_FILES = ("compiler/version.info", "share/info/runtime/version.info")
USUAL_GIB = 55  # of the pool on a card of 64 GB, for estimates that see no card
MARGIN = 0.15  # of the cap, for what the dry run does not count
_POOL_SHARE = 0.92  # HCCL and the driver allocate outside MindSpore's pool
_CHIPS_WITHOUT_BF16 = ("ascend910", "ascend310b", "ascend310p")  # as MindSpore groups them


def _version_in(path: Path) -> str | None:
    found = re.search(r"(?mi)^\w*version=([\w.-]+)", path.read_text(errors="replace")) if path.is_file() else None
    return found[1] if found else None


def cann_version() -> str | None:
    """The version in the folder that CANN's set_env.sh names."""
    home = os.environ.get("ASCEND_HOME_PATH")
    return next(filter(None, (_version_in(Path(home, name)) for name in _VERSION_FILES)), None) if home else None


def driver_version() -> str | None:
    return _version_in(Path("/usr/local/Ascend/driver/version.info"))


def source_digest() -> str:
    """Of this package's code, which may change without its version."""
    return value_digest([file_digest(path) for path in sorted(Path(__file__).parents[1].rglob("*.py"))])


def supported_cann_versions() -> list[str]:
    """The major.minor versions that MindSpore's own start-up check accepts."""
    source = (Path(ms.__file__).parent / "run_check" / "_check_version.py").read_text()
    listed = re.search(r"class AscendEnvChecker.*?self\.version = \[(.*?)\]", source, re.DOTALL)
    return re.findall(r"\d+\.\d+", listed[1]) if listed else []


def matching_cann_version() -> str:
    """The major.minor version that compiled the kernels in MindSpore's wheel."""
    built = _version_in(Path(ms.__file__).parent / "lib/plugin/ascend/custom_ascendc_910b/version.info")
    return ".".join(built.split(".")[:2]) if built else supported_cann_versions()[-1]


def packages_to_install(further_modules: Iterable[str] = ()) -> list[str]:
    """The packages of CANN's compiler that are missing, and those of modules that it has asked for in vain."""
    missing = [module for module in _COMPILER_NEEDS if not find_spec(module)]
    return list(dict.fromkeys(_COMPILER_NEEDS.get(module, module) for module in (*missing, *further_modules)))


def chip() -> str:
    return str(ms.hal.get_device_name(0))


def number() -> int:
    """This process's card among the visible ones. Only the context knows what msrun's DEVICE_ID has chosen."""
    rank = os.environ.get("MS_NODE_ID", "")
    if rank.isdecimal() and "DEVICE_ID" not in os.environ:  # a rank that was started by hand, and has not joined yet
        return int(rank) % int(ms.device_context.ascend.device_count())
    return int(ms.get_current_device().device_id or ms.get_context("device_id"))


def number_on_the_host() -> str:
    visible = os.environ.get("ASCEND_RT_VISIBLE_DEVICES", "").replace(",", " ").split()
    return visible[number()] if number() < len(visible) else str(number())


def is_910b_or_later() -> bool:
    """Whether the chip has bf16 and fused attention."""
    return MSContext.get_instance().get_ascend_soc_version() not in _CHIPS_WITHOUT_BF16


def memory_gib() -> float:
    """The card's total memory. Call after `open_card`."""
    return float(ms.hal.get_device_properties(number()).total_memory) / 2**30


def usable_gib() -> int:
    """What MindSpore's pool can have without a cap. The dry run has no card, and takes the usual one's."""
    return USUAL_GIB if device.is_simulated() else int(memory_gib() * _POOL_SHARE)


def cap_gib(runtime: RuntimeConfig, otherwise: float = USUAL_GIB) -> float:
    return float(runtime.max_device_memory[:-2]) if runtime.max_device_memory else float(otherwise)


def has_room(needed: float, runtime: RuntimeConfig) -> bool:
    """Whether so many bytes fit beside what the device holds now."""
    if device.current() == "CPU":
        return True
    return device.held_memory() + needed <= (1 - MARGIN) * cap_gib(runtime, usable_gib()) * 2**30


def settings_for(gib: float) -> str:
    """What to pass for a card with so much memory."""
    flag = f"--max_device_memory {max(int(gib * _POOL_SHARE), 1)}GB"
    return f"Pass {flag}. With that flag, `plan` names the ZeRO stage, sequence shards and batch sizes that fit."


@contextmanager
def explaining_the_cap() -> Iterator[None]:
    """Explain MindSpore's error for a cap above the free memory, which comes when it first uses the card."""
    try:
        yield
    except RuntimeError as error:
        found = re.search(r"max_device_memory should be in range \(0-([\d.]+)\]MB, but got ([\d.]+)MB", str(error))
        if not found:
            raise
        free, cap = (float(megabytes) / 1024 for megabytes in found.groups())
        raise UserError(
            f"max_device_memory is {cap:g}GB, and this {chip()} has {free:.1f} GiB free.",
            f"If `npu-smi info` shows another job on the card, stop it. Otherwise: {settings_for(free)}",
        ) from error


def open_card() -> None:
    """Use the card now, if there is one, so that a cap which it cannot give stops a job before its work.

    Ranks must have joined first, since that deals out the cards.
    """
    if device.current() == "Ascend":
        with explaining_the_cap():
            ms.Tensor([0.0]).move_to("Ascend")
