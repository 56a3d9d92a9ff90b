import re
from pathlib import Path

import pytest

from tools import write_options

REPOSITORY = Path(__file__).parents[2]
GENERATED = ("options.md", "migration.md")


def anchors(page):
    """What GitHub makes of the headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_the_options_page_is_current():
    assert write_options.PAGE.read_text() == write_options.page(), "run python tools/write_options.py"


@pytest.mark.parametrize(
    "page",
    [*sorted(REPOSITORY.glob("*.md")), *sorted(REPOSITORY.glob("docs/*.md")), REPOSITORY / "tests/README.md"],
    ids=lambda p: p.name,
)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def test_the_manual_is_short():
    pages = [REPOSITORY / "README.md", *REPOSITORY.glob("docs/*.md")]
    words = {page.name: len(page.read_text().split()) for page in pages if page.name not in GENERATED}
    assert sum(words.values()) < 20_000, words
