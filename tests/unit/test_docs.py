import re
from pathlib import Path

import pytest

from tools import write_options

REPOSITORY = Path(__file__).parents[2]


def test_the_options_page_is_current():
    assert write_options.PAGE.read_text() == write_options.page(), "run python tools/write_options.py"


@pytest.mark.parametrize(
    "page", [*sorted(REPOSITORY.glob("*.md")), *sorted(REPOSITORY.glob("docs/*.md"))], ids=lambda p: p.name
)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
