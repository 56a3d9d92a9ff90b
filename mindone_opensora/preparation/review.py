"""The pages on which the user looks over what was kept and dropped."""

from collections import Counter
from collections.abc import Iterable
from itertools import count
from pathlib import Path
from typing import Any

from mindone_opensora.base.errors import UserError
from mindone_opensora.preparation.rows import Entry, Result
from mindone_opensora.preparation.sources import Seen
from mindone_opensora.preparation.tables import TABLE, TRAIN, VAL, Row, cut_of
from mindone_opensora.reports.pages import is_ours_or_free, write_page

PAGE_ENTRIES = 500
_KIND = "preparation"
_FRAMES = 3


def page_file(output: Path, number: int = 1) -> Path:
    return output / ("index.html" if number == 1 else f"clips-{number}.html")


def check_page_is_ours(output: Path) -> None:
    if not is_ours_or_free(page_file(output), _KIND):
        raise UserError(f"{page_file(output)} is not from `prepare`.", "Move it away, or choose another output_path.")


def summary(result: Result) -> list[str]:
    lines = []
    for table in (TRAIN, VAL):
        entries = [entry for entry in result.kept if entry.row[TABLE] == table]
        length = sum(clip.scores.get("seconds", 0) for clip, _ in entries if clip)
        sources = len({row["path"] for _, row in entries})
        lines.append(f"{table}: {len(entries):,} clip(s) from {sources:,} file(s), {length:,.1f} s of video.")
    reasons = Counter(row["reason"] for _, row in result.dropped).most_common()
    return [*lines, f"dropped.csv: {', '.join(f'{number:,} {reason}' for reason, number in reasons) or 'nothing'}."]


def _resolution(row: Row, seen: Seen) -> str:
    """Height by width, after the row's crop, which the user may have changed."""
    left, right, top, bottom = cut_of(row).crop or (0, seen.width, 0, seen.height)
    return f"{bottom - top}x{right - left}"


def _card(entry: Entry, files: dict[str, Seen], output: Path) -> dict[str, Any]:
    clip, row = entry
    pictures = [path.relative_to(output).as_posix() for path in clip.pictures(_FRAMES)] if clip else []
    card = {"row": row, "table": row.get(TABLE), "pictures": pictures, "scores": clip.scores if clip else {}}
    return card | {"resolution": _resolution(row, files[row["path"]]) if row["path"] in files else None}


def write_review(result: Result, found: Iterable[Seen], output: Path) -> None:
    """Each page has its share of both lists, so the first shows some of each."""
    kept, dropped = result
    files = {seen.path: seen for seen in found}
    pages = [page_file(output, n + 1) for n in range(max(len(kept) - 1, len(dropped) - 1, 0) // PAGE_ENTRIES + 1)]
    shared = {"title": "Prepared clips", "summary": summary(result), "pages": [page.name for page in pages]}
    for number, page in enumerate(pages):
        part = slice(number * PAGE_ENTRIES, (number + 1) * PAGE_ENTRIES)
        cards = {
            name: [_card(entry, files, output) for entry in entries[part]] for name, entries in result._asdict().items()
        }
        write_page(page, _KIND, here=page.name, **shared, **cards)
    for stale in (page_file(output, number) for number in count(len(pages) + 1)):
        if not (stale.exists() and is_ours_or_free(stale, _KIND)):
            break
        stale.unlink()
