"""The page that shows a folder's samples."""

from contextlib import suppress
from itertools import count
from pathlib import Path
from urllib.parse import quote

from mindone_opensora.base.errors import UserError
from mindone_opensora.data.old_caches import files_in
from mindone_opensora.reports.pages import is_ours_or_free, write_page
from mindone_opensora.sampling.files import media_file, read_settings

_KIND = "gallery"


def _figure(settings_file: Path) -> dict[str, str] | None:
    sample = media_file(settings_file.with_suffix(""))
    with suppress(UserError):  # another program's file
        if sample and "prompt" in (settings := read_settings(settings_file)):
            source, link = (f"./{quote(path.name, errors='surrogateescape')}" for path in (sample, settings_file))
            made_on = f" ({settings['device']})" if settings.get("device") else ""
            return {"source": source, "suffix": sample.suffix, "caption": settings["prompt"] + made_on, "link": link}
    return None


def write_gallery(folder: Path) -> Path | None:
    """Show every sample in the folder, whichever rank or run made it. Another program's index.html is left alone."""
    figures = list(filter(None, map(_figure, files_in(folder, "output_path", (".json",)))))
    if not figures:
        return None
    pages = (folder / f"index{f'-{number}' if number > 1 else ''}.html" for number in count(1))
    page = next(page for page in pages if is_ours_or_free(page, _KIND))
    write_page(page, _KIND, title="Samples", figures=figures)
    return page
