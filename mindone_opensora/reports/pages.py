"""Writes the HTML pages from `templates/`. They hold no script, and Jinja escapes every text."""

from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from mindone_opensora.base.files import write_text

_TEMPLATES = Environment(
    loader=PackageLoader("mindone_opensora.reports"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
)


def _mark(kind: str) -> str:
    return f'<!doctype html>\n<meta charset="utf-8">\n<meta name="generator" content="mindone-opensora {kind}">\n'


def is_ours_or_free(page: Path, kind: str) -> bool:
    if not page.is_file():
        return not page.exists()
    with page.open("rb") as file:
        return file.read(len(_mark(kind))) == _mark(kind).encode()


def write_page(page: Path, kind: str, **values: object) -> None:
    """The template is called after the kind, unless `template` is among the values."""
    write_text(page, _mark(kind) + _TEMPLATES.get_template(f"{values.get('template', kind)}.html").render(values))
