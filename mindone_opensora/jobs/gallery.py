"""The page that shows a folder's samples."""

from contextlib import suppress
from html import escape
from itertools import count
from pathlib import Path
from urllib.parse import quote

from mindone_opensora.base.errors import UserError
from mindone_opensora.base.files import write_text
from mindone_opensora.data.stored_prompts import files_in
from mindone_opensora.jobs.sample_files import MEDIA_ENDINGS, read_settings, with_ending

_MARK = '<!doctype html>\n<meta charset="utf-8">\n<meta name="generator" content="mindone-opensora gallery">\n'
_HEAD = """<meta name="viewport" content="width=device-width">
<title>Samples</title>
<style>
body { font: 15px system-ui; margin: 1.5rem; color-scheme: light dark; }
main { display: grid; gap: 1.5rem; grid-template-columns: repeat(auto-fill, minmax(18rem, 1fr)); }
figure { margin: 0; overflow-wrap: anywhere; }
video, img { width: 100%; }
</style>
"""


def _figure(settings_file: Path) -> str | None:
    stem = settings_file.with_suffix("")
    media = next((path for ending in MEDIA_ENDINGS if (path := with_ending(stem, ending)).is_file()), None)
    with suppress(UserError):  # another program's file
        if media and "prompt" in (settings := read_settings(settings_file)):
            source, link = (f"./{quote(path.name, errors='surrogateescape')}" for path in (media, settings_file))
            video = f'<video src="{source}" controls loop muted playsinline preload="metadata"></video>'
            shown = video if media.suffix == ".mp4" else f'<img src="{source}" alt="" loading="lazy">'
            caption = f'{escape(settings["prompt"])} <a href="{link}">settings</a>'
            return f"<figure>{shown}<figcaption>{caption}</figcaption></figure>\n"
    return None


def _is_ours_or_free(page: Path) -> bool:
    if not page.is_file():
        return not page.exists()
    with page.open("rb") as file:
        return file.read(len(_MARK)) == _MARK.encode()


def write_gallery(folder: Path) -> Path | None:
    """Of every sample in the folder, whichever rank or run made it. Another program's index.html is left alone."""
    figures = list(filter(None, map(_figure, files_in(folder, "output_path", (".json",)))))
    if not figures:
        return None
    pages = (folder / f"index{f'-{number}' if number > 1 else ''}.html" for number in count(1))
    page = next(filter(_is_ours_or_free, pages))
    write_text(page, f"{_MARK}{_HEAD}<main>\n{''.join(figures)}</main>\n")
    return page
