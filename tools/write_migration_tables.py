"""Prints the tables of docs/migration.md: `python tools/write_migration_tables.py`."""

from collections import defaultdict

from mindone_opensora.cli.legacy.rules import Table
from mindone_opensora.cli.legacy.scripts import SCRIPTS
from mindone_opensora.cli.legacy.tables.lora_trainers import DIFFSYNTH, MUSUBI
from mindone_opensora.cli.legacy.tables.trainers import TRAINER
from mindone_opensora.cli.legacy.tables.upstream import UPSTREAM_SAMPLE, UPSTREAM_TRAIN

_TRAINERS = "Both training scripts"


def _section(title: str, table: Table) -> str:
    by_fate = defaultdict(list)
    for name, rule in table.items():
        by_fate[rule.fate].append(f"`{name}`" + ("" if rule.default is None else f" [{rule.default}]"))
    fates = sorted(by_fate, key=lambda fate: (fate.startswith("refused"), fate.startswith("not"), fate != "the same"))
    rows = [f"| {', '.join(by_fate[fate])} | {fate} |" for fate in fates]
    return "\n".join([f"### {title}", "", "| Old option | Now |", "|---|---|", *rows, ""])


def reference() -> str:
    tables = {_TRAINERS: TRAINER}
    for name, script in SCRIPTS.items():
        shared = TRAINER if TRAINER.keys() <= script.table.keys() else {}
        tables[name] = {option: rule for option, rule in script.table.items() if shared.get(option) is not rule}
    tables |= {"Upstream's training configs": UPSTREAM_TRAIN, "Upstream's sampling configs": UPSTREAM_SAMPLE}
    tables |= {"musubi-tuner's flags": MUSUBI, "DiffSynth's flags": DIFFSYNTH}
    return "\n".join(_section(title, table) for title, table in tables.items())


if __name__ == "__main__":
    print(reference(), end="")
