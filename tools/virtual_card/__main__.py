"""Runs a command on MindSpore's Ascend back end, with a virtual card in place of CANN and the hardware."""

import argparse
import importlib.util
import os
import shutil
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path[0] = str(HERE.parent)

from mindone_opensora.base.errors import UserError
from virtual_card.build import PYTHON_FOLDER, build

CHIPS = ("Ascend910B1", "Ascend910B4", "Ascend910ProB")
FAULTS = ("wrong", "crash")
_EXAMPLE = "example: python tools/virtual_card --cards 2 mindone-opensora doctor"


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python tools/virtual_card", description=__doc__, epilog=_EXAMPLE)
    parser.add_argument("--cards", type=int, default=1, help="ranks to start on this machine, up to 8 (default: 1)")
    parser.add_argument("--launcher", choices=("msrun", "mpirun"), default="msrun", help="what starts several ranks")
    parser.add_argument("--log_dir", help="where msrun writes each rank's output")
    parser.add_argument("--gib", type=float, default=64, help="memory of each card (default: 64)")
    parser.add_argument("--chip", choices=CHIPS, default=CHIPS[0], help="the last is a first-generation 910")
    parser.add_argument("--narrow_attention", action="store_true", help="hold attention to MindSpore's own limits")
    parser.add_argument("--fault", choices=FAULTS, help="what attention does beyond those limits, on long sequences")
    parser.add_argument("--faulty_card", type=int, default=0, help="the card that has this fault (default: 0)")
    timed = "compute nothing, and let each kernel take the time of its bytes at so many GB a second"
    parser.add_argument("--timed", type=float, default=0, metavar="RATE", help=timed)
    parser.add_argument("--trace", action="store_true", help="print every kernel with its arguments")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="the program and its arguments")
    options = parser.parse_args(arguments)
    options.command = options.command[options.command[:1] == ["--"] :]
    if not options.command:
        parser.error("there is no command to run")
    if not 1 <= options.cards <= 8:
        parser.error("--cards must be from 1 to 8")
    if not 0 <= options.faulty_card < options.cards:
        parser.error("--faulty_card must be one of the cards, which are counted from 0")
    if options.timed and (options.cards > 1 or not options.timed > 0):
        parser.error("--timed takes a positive rate, and one card")
    if not 0.1 <= options.gib <= 128:
        parser.error("--gib must be from 0.1 to 128")
    return options


def _prepended(name: str, value: object, separator: str = os.pathsep) -> str:
    return separator.join(filter(None, (str(value), os.environ.get(name))))


def environment(options: argparse.Namespace, home: Path) -> dict[str, str]:
    settings = {"COUNT": options.cards, "GIB": options.gib, "CHIP": options.chip, "TRACE": "1" * options.trace}
    settings |= {"PYTHON": sys.executable, "WORKER": HERE / "worker.py", "TIMED": options.timed}
    settings |= {"NARROW_ATTENTION": "1" * options.narrow_attention}
    settings |= {"FAULT": options.fault or "", "FAULTY_CARD": options.faulty_card}
    return {
        **os.environ,
        **{f"VIRTUAL_CARD_{name}": str(value) for name, value in settings.items()},
        "ASCEND_HOME_PATH": str(home),
        "LD_LIBRARY_PATH": _prepended("LD_LIBRARY_PATH", home / "lib64"),
        "PYTHONPATH": _prepended("PYTHONPATH", home / PYTHON_FOLDER),
        "ASCEND_OPP_PATH": str(home / "opp"),
        "PATH": _prepended("PATH", Path(sys.executable).parent),
        # As on a 910B with a current driver. MindSpore would look for the driver's files to decide.
        "MS_ALLOC_CONF": _prepended("MS_ALLOC_CONF", "enable_vmm:True", ","),
        # A fused kernel is a program for the card's cores, which nothing here can run. So no operator may join one.
        "MS_DEV_GRAPH_KERNEL_FLAGS": "--enable_cluster_ops_only=None --enable_expand_ops_only=None",
        # A kept verdict on the fast kernels depends on all such variables, so none holds for a card with other faults.
        "MS_DEV_VIRTUAL_CARD": f"{options.narrow_attention} {options.fault} {options.faulty_card}",
        "MS_WORKER_IP": "127.0.0.1",
        "OMPI_MCA_oob_tcp_if_include": "lo",
        "OMPI_MCA_btl": "self,vader",
    }


def command_line(options: argparse.Namespace) -> list[str]:
    command = [sys.executable] * options.command[0].endswith(".py") + options.command
    if options.cards == 1:
        return command
    launch = [str(HERE.parents[1] / "scripts" / "launch.sh"), "--launcher", options.launcher]
    launch += ["--nodes=1", "--hosts=localhost", f"--ranks_per_node={options.cards}"]
    return [*launch, *(["--log_dir", options.log_dir] if options.log_dir else []), "--", *command]


def run(options: argparse.Namespace) -> None:
    if os.environ.get("MS_SIMULATION_LEVEL"):
        raise UserError("MS_SIMULATION_LEVEL is set, so MindSpore would launch no kernel.", "Unset it.")
    if not importlib.util.find_spec("torch"):
        raise UserError("The virtual card computes with PyTorch, which is missing.", "Install the extra `card`.")
    variables, command = environment(options, build()), command_line(options)
    if not shutil.which(command[0], path=variables["PATH"]):
        raise UserError(f"{command[0]} was not found.", "Activate its environment, or install it.")
    work = "whose kernels only take time" if options.timed else "computed by PyTorch on the CPU"
    print(
        f"virtual card: {options.cards} x {options.chip} of {options.gib:g} GiB, {work}. "
        f"Graphs at O1 run unfused, and {'values' if options.timed else 'times'} mean nothing.",
        file=sys.stderr,
        flush=True,
    )
    os.execvpe(command[0], command, variables)


if __name__ == "__main__":
    try:
        run(parse(sys.argv[1:]))
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
