"""Writes docs/options.md from the config schema: python tools/write_options.py"""

import json
from pathlib import Path

from mindone_opensora.base.files import write_text
from mindone_opensora.base.registry import FAMILIES
from mindone_opensora.config.load import Layer, options_of, train_schema
from mindone_opensora.config.preparation import PrepareConfig
from mindone_opensora.config.sampling import SampleConfig
from mindone_opensora.config.section import Section
from mindone_opensora.config.tools import DecodeConfig, EvaluateConfig, ReconstructConfig

PAGE = Path(__file__).parents[1] / "docs" / "options.md"
HEAD = """# Options

Look up any option here. Each is a key of its section in a config, and a flag under the same name.
`tools/write_options.py` writes this page from the schema.
"""


def _tables(schema: type[Section], shown: set[tuple[str | None, str, str]]) -> str:
    rows: dict[str | None, str] = {}
    for name, option in options_of(schema).items():
        text = str(option.field.description).replace("|", "\\|")
        if name not in schema.unused and (option.section, name, text) not in shown:
            shown.add((option.section, name, text))
            rows[option.section] = (
                f"{rows.get(option.section, '')}| `{name}` | `{json.dumps(option.field.default)}` | {text} |\n"
            )
    return "".join(
        f"\n### {f'`{section}`' if section else 'Top level'}\n\n| Option | Default | Meaning |\n|---|---|---|\n{lines}"
        for section, lines in rows.items()
    )


def page() -> str:
    """An option that an earlier heading has shown is not repeated."""
    shown: set[tuple[str | None, str, str]] = set()
    parts = {f"`train` with `family: {name}`": FAMILIES[name].options for name in FAMILIES.built_in}
    parts |= {"`distill`": train_schema([Layer("The page", {"objective": "distillation"})])}
    parts |= {"`sample`": SampleConfig, "`decode`": DecodeConfig}
    parts |= {"`reconstruct`": ReconstructConfig, "`prepare`": PrepareConfig, "`evaluate`": EvaluateConfig}
    return HEAD + "".join(f"\n## {title}\n{_tables(schema, shown)}" for title, schema in parts.items())


if __name__ == "__main__":
    write_text(PAGE, page())
