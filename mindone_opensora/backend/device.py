"""Chooses the device and applies the process-wide settings."""

import ctypes
import gc
import logging
import mmap
import os
import resource
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import mindspore as ms
from mindspore import communication
from mindspore._c_expression import DeviceContextManager, DeviceManagerConf, RuntimeConf

from mindone_opensora.backend import cpu, standins
from mindone_opensora.base.errors import UserError
from mindone_opensora.base.host import pause_at_exit
from mindone_opensora.config.schema import RuntimeConfig

log = logging.getLogger(__name__)
cpu.favour_convolutions()  # on import, since `load_model` does not call `start`

# With any of these MindSpore compiles but computes nothing, and every tensor reads as zeros.
_NO_VALUES = ("MS_SIMULATION_LEVEL", "MS_DEV_PRECOMPILE_ONLY")
_CARD_DEFAULTS = {
    "MS_ASCEND_CHECK_OVERFLOW_MODE": "INFNAN_MODE",  # overflow must show in the gradients
    "HCCL_CONNECT_TIMEOUT": "6000",  # ranks wait for each other through long compiles,
    "HCCL_EXEC_TIMEOUT": "6000",  # and in a collective while one fills a cache or makes a preview
}
# MindSpore tells its callback threads to end, and does not wait for them. They notice within half a second, and one
# that does so while its library's globals are being destroyed crashes a process that has done all of its work.
_CALLBACK_THREAD_SECONDS = 0.7
_spent: list[ms.Tensor] = []


def refuse_simulation() -> None:
    for name in _NO_VALUES:
        if os.environ.get(name):
            raise UserError(f"{name} is set, so MindSpore would compute no values.", "Unset it and run again.")
    if folder := standins.on_library_path(standins.EMPTY_MARKER):
        raise UserError(f"{folder} holds the dry run's empty CANN libraries.", "Remove it from LD_LIBRARY_PATH.")


def is_simulated() -> bool:
    """Whether this is the dry run, which computes no values."""
    return bool(os.environ.get("MS_SIMULATION_LEVEL"))


def _has_virtual_card() -> bool:
    return bool(standins.on_library_path(standins.VIRTUAL_CARD_MARKER))


def detect() -> str:
    """The device that the hardware offers. A card which MindSpore cannot use is then an error, not a CPU run."""
    return "Ascend" if _has_virtual_card() or any(Path("/dev").glob("davinci[0-9]*")) else "CPU"


def label() -> dict[str, str]:
    """Fields for logs, checkpoints and samples, so that the virtual card's results never pass for a card's."""
    return {"device": "virtual card"} if current() == "Ascend" and _has_virtual_card() else {}


def start(runtime: RuntimeConfig, simulated: bool = False, owns_process: bool = True) -> None:
    """Choose and set up the device, or take the one in use as it is. Only the dry run passes `simulated`."""
    if owns_process:
        _freeze_imports()
    if simulated:
        communication.GlobalComm.CHECK_ENVS = False  # the check imports a package that comes with CANN
    else:
        refuse_simulation()
    _claim(runtime.device_target, runtime.max_device_memory)
    if runtime.deterministic:
        _make_deterministic()
    _choose_compiler(runtime)
    if current() == "CPU":
        cpu.configure(runtime.cpu_threads)


@cache
def _freeze_imports() -> None:
    """MindSpore collects garbage before it compiles any graph, and would walk every imported module each time."""
    gc.freeze()


@contextmanager
def running_as(runtime: RuntimeConfig) -> Iterator[None]:
    """Apply the settings that a program may have changed since `start`, and then give it its own again."""
    mode, jit_config = ms.get_context("mode"), ms.get_context("jit_config")
    _choose_compiler(runtime)
    try:
        yield
    finally:
        ms.set_context(mode=mode, jit_config=jit_config)


def _choose_compiler(runtime: RuntimeConfig) -> None:
    ms.set_context(mode=runtime.mode, jit_config={"jit_level": runtime.jit_level})


@cache
def _claim(wanted: str, max_memory: str | None) -> None:
    in_use = current() if DeviceManagerConf.get_instance().is_device_enable() or card_is_open() else None
    target = (in_use or detect()) if wanted == "auto" else wanted
    if in_use not in (None, target):
        raise UserError(
            f"This process computes on {in_use} already, and MindSpore cannot change to {target}.",
            "Leave device_target unset, or start a new process.",
        )
    if target == "Ascend":
        for name, value in _CARD_DEFAULTS.items():
            os.environ.setdefault(name, value)
        if not is_simulated():
            pause_at_exit(_CALLBACK_THREAD_SECONDS)
    if not in_use and (target == "Ascend" or target != current()):
        _set_device(target)
    description = f"{target} (virtual card)" if label() else target
    if max_memory and target != "Ascend":
        description += f", memory cap {max_memory} (applies to cards only)"
    elif max_memory and (card_is_open() or RuntimeConf.get_instance().is_memory_configured()):
        log.warning("max_device_memory has no effect, since this process has set up the card's memory already.")
    elif max_memory:
        ms.runtime.set_memory(max_size=max_memory)
        description += f", memory cap {max_memory}"
    log.info("Device: %s", description)


def card_is_open() -> bool:
    """Whether this process has begun to use a card, and so holds its memory."""
    context = DeviceContextManager.get_instance().get_device_context("Ascend")
    return context is not None and context.initialized()


def _set_device(target: str) -> None:
    card = os.environ.get("OMPI_COMM_WORLD_LOCAL_RANK")  # MindSpore promises to deal out cards under msrun only
    try:
        ms.set_device(target, int(card) if card and target == "Ascend" else None)
    except (RuntimeError, ValueError) as error:
        cause = next((line.strip() for line in str(error).splitlines() if line.strip(" -")), "")
        raise UserError(
            f"MindSpore {ms.__version__} cannot use the device {target}: {cause}",
            "Source CANN's set_env.sh and check that its version suits MindSpore's, or pass --device_target CPU.",
        ) from error


def _make_deterministic() -> None:
    """Switch deterministic kernels on. This also sets HCCL_DETERMINISTIC, which a group reads as it forms."""
    if ms.get_context("deterministic") == "ON":
        return
    try:
        ms.set_deterministic(True)
    except RuntimeError as error:
        raise UserError("This process has switched deterministic kernels off.", "Start a new process.") from error


def current() -> str:
    return str(ms.get_current_device().device_target)


def peak_memory() -> int:
    """The most bytes in use on the card since the last call."""
    ms.runtime.synchronize()
    return _take_peak()


def recent_peak() -> int:
    """As `peak_memory`, without waiting for the card. On the CPU it is the most that the process has ever held."""
    return _take_peak() if current() == "Ascend" else 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _take_peak() -> int:
    peak = int(ms.runtime.max_memory_allocated())
    ms.runtime.reset_peak_memory_stats()
    return peak


def wait() -> None:
    """Wait until the device has done what was asked of it."""
    if current() == "Ascend":
        ms.runtime.synchronize()


def held_memory() -> int:
    """Bytes on the card now."""
    free_spent()
    ms.runtime.synchronize()
    return int(ms.runtime.memory_allocated())


def move_to_host(parameters: list[ms.Parameter]) -> None:
    """Free their memory on the card. The next graph that reads them brings them back."""
    if current() == "Ascend":
        ms.runtime.synchronize()
        for parameter in parameters:
            if parameter.device == "CPU":
                continue
            parameter._offload()
            # Only new data makes a compiled graph look a weight up again. Without it, it would read the freed memory.
            parameter.set_data(ms.Tensor(parameter.asnumpy(), parameter.dtype))


def discard(tensors: Iterable[ms.Tensor]) -> None:
    """Free tensors that will not be read again. A graph otherwise holds its inputs until its next call."""
    if current() == "Ascend":
        ms.runtime.synchronize()
        for tensor in tensors:
            tensor.untyped_storage().resize_(0)


def discard_weights(parameters: Iterable[ms.Parameter]) -> None:
    """Free parameters whose graph is kept. They need new data before it runs again."""
    if current() == "Ascend":
        discard(parameters)
        return
    # On the CPU the graph holds their memory until its next call. The system can still have the pages back.
    advise = ctypes.CDLL(None).madvise
    for parameter in parameters:
        values = parameter.asnumpy()
        skipped = -values.ctypes.data % mmap.PAGESIZE
        if (size := (values.nbytes - skipped) // mmap.PAGESIZE * mmap.PAGESIZE) > 0:
            advise(ctypes.c_void_p(values.ctypes.data + skipped), ctypes.c_size_t(size), mmap.MADV_DONTNEED)


def discard_later(tensors: Iterable[ms.Tensor]) -> None:
    """As `discard`, without waiting for the card now. They are freed before the next network runs."""
    if current() == "Ascend":
        _spent.extend(tensors)


def free_spent() -> None:
    if _spent:
        discard(_spent)
        _spent.clear()


def version() -> tuple[int, ...]:
    """MindSpore's major and minor version."""
    return tuple(map(int, ms.__version__.split(".")[:2]))


def has_uneven_split() -> bool:
    """Whether a split into unequal parts has a kernel. The CPU has none in 2.7; those up to 2.10 are untried."""
    return current() == "Ascend" or version() >= (2, 10)


def has_native_collectives() -> bool:
    """Whether every collective exists. The CPU has only AllReduce in subgroups, and no ReduceScatter or AlltoAll."""
    return current() == "Ascend"
