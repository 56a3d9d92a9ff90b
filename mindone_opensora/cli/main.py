"""The entry point: logging, dispatch and exit statuses."""

import io
import logging
import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Sequence

from tqdm import tqdm

from mindone_opensora import __version__
from mindone_opensora.base.errors import UserError, is_out_of_memory, suggest
from mindone_opensora.cli.commands import COMMANDS
from mindone_opensora.cli.flags import CommandParser
from mindone_opensora.config.aliases import USE_FAST
from mindone_opensora.parallel.supervision import rank


class _AboveProgressBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + record.getMessage(), file=sys.stderr)


def _set_up_output() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        if sys.stdout.isatty():
            sys.stdout.reconfigure(errors="backslashreplace")
        else:  # a printed config or table is read back as UTF-8, whatever the locale
            sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    log = logging.getLogger("mindone_opensora")
    if not any(isinstance(handler, _AboveProgressBar) for handler in log.handlers):
        log.addHandler(_AboveProgressBar())
        log.setLevel(logging.INFO)
        log.propagate = False
    os.environ.setdefault("GLOG_v", "3")  # MindSpore's errors only
    os.environ.setdefault("MS_OM_PATH", tempfile.gettempdir())  # where it dumps a graph that fails to compile
    warnings.filterwarnings("ignore", "The value of the smallest subnormal")


def _overview() -> str:
    lines = [f"  {name:13}{(command.__doc__ or '').splitlines()[0]}" for name, command in COMMANDS.items()]
    return "\n".join(["usage: mindone-opensora COMMAND [--help]", "", *lines])


def _dispatch(arguments: Sequence[str]) -> int | None:
    name = arguments[0] if arguments else "--help"
    if name in ("-h", "--help", "--version"):
        print(__version__ if name == "--version" else _overview())
        return 0
    if name not in COMMANDS:
        hint = USE_FAST if name == "calibrate" else suggest(name, COMMANDS)
        raise UserError(f"The command '{name}' is unknown.", hint or "See mindone-opensora --help.")
    return COMMANDS[name](CommandParser(name, COMMANDS[name].__doc__ or "", arguments[1:]), arguments[1:])


def _watched(action: Callable[[], int | None]) -> int:
    """Under launch.sh, the way in which a rank ends decides whether the job is restarted."""
    rank.start_watcher()
    try:
        status = action() or 0
    except (Exception, KeyboardInterrupt) as error:
        rank.note_error(error)
        raise
    rank.note_status(status)
    return status


def run(action: Callable[[], int | None]) -> int:
    """The exit status: 2 for a user's mistake, and 128 plus the signal's number for a run that was stopped."""
    _set_up_output()
    try:
        return _watched(action)
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains again as it exits
        return 141
    except OSError as error:
        if error.errno is None:
            raise
        if isinstance(error, FileExistsError | NotADirectoryError) and error.filename:
            print(f"error: A folder is needed at {error.filename}, and a file is in the way.", file=sys.stderr)
            return 2
        where = f" ({error.filename})" if error.filename else ""
        print(f"error: {error.strerror}{where}. Check the path, its permissions and the free space.", file=sys.stderr)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        print(
            "error: Out of memory. Use a smaller size, length, batch_size or vae_micro_batch_size, "
            "more sequence_parallel_shards, or a higher max_device_memory.",
            file=sys.stderr,
        )
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    return 2


def main(arguments: Sequence[str] | None = None) -> int:
    return run(lambda: _dispatch(sys.argv[1:] if arguments is None else arguments))
