"""What the HTML pages share. They hold no script, and every text passes through `escaped`."""

from html import escape
from pathlib import Path

from mindone_opensora.base.files import write_text

_HEAD = """<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="script-src 'none'; object-src 'none'">
<style>
body { font: 15px/1.4 system-ui; margin: 1.5rem; color: #222; background: #fff; }
h1, td, figure { overflow-wrap: anywhere; }
h2 { margin-top: 2rem; }
.grid { display: grid; gap: 1.5rem; grid-template-columns: repeat(auto-fill, minmax(min(var(--w, 18rem), 100%), 1fr)); }
.charts { --w: 26rem; }
figure { margin: 0; }
video, img { width: 100%; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; margin: 1rem 0; }
th, td { padding: .25rem 1.2rem .25rem 0; text-align: left; vertical-align: top; border-bottom: 1px solid #ddd; }
td { min-width: 3rem; }
pre { overflow-x: auto; }
</style>
"""


def escaped(value: object) -> str:
    """Bytes of a file name that are not UTF-8 are spelt out."""
    return escape(str(value).encode(errors="backslashreplace").decode())


def media(source: str, suffix: str) -> str:
    if suffix == ".mp4":
        return f'<video src="{source}" controls loop muted playsinline preload="metadata"></video>'
    return f'<img src="{source}" alt="" loading="lazy">'


def _mark(kind: str) -> str:
    return f'<!doctype html>\n<meta charset="utf-8">\n<meta name="generator" content="mindone-opensora {kind}">\n'


def is_ours_or_free(page: Path, kind: str) -> bool:
    if not page.is_file():
        return not page.exists()
    with page.open("rb") as file:
        return file.read(len(_mark(kind))) == _mark(kind).encode()


def write_page(page: Path, kind: str, title: str, body: str) -> None:
    write_text(page, f"{_mark(kind)}<title>{escaped(title)}</title>\n{_HEAD}{body}\n")
