"""Caption cleaning. The released models learnt from text cleaned this way, so its oddities are kept."""

import html
import re
import warnings
from urllib.parse import unquote_plus

import ftfy
from bs4 import BeautifulSoup, ParserRejectedMarkup

from mindone_opensora.base.errors import UserError
from mindone_opensora.data.text_files import MAX_CAPTION_LENGTH

Rules = list[tuple[re.Pattern[str], str]]


def _rules(*pairs: tuple[str, str]) -> Rules:
    return [(re.compile(pattern), replacement) for pattern, replacement in pairs]


def _apply(rules: Rules, text: str) -> str:
    for pattern, replacement in rules:
        text = pattern.sub(replacement, text)
    return text


_CJK = re.compile(r"[\u3040-\u30ff\u31c0-\u9fff\uac00-\ud7af\uf900-\ufaff\U00020000-\U0003ffff]")
_THREE_WORDS = re.compile(r"(?:^| )[A-Za-z]+ [A-Za-z]+ [A-Za-z]+\b")
_LETTERS = "[A-Za-z]+"
_FILE_TYPE = "(?:png|jpe?g|bmp|webp|eps|pdf|apk|mp4)"
_HOST_AND_PATH = r"[A-Za-z0-9.-]+\.(?:com|co|ru|net|org|edu|gov|it)[\w/-]*\b/?(?!@)"
_DASH = r"[-\u058a\u05be\u1400\u1806\u2010-\u2015\u2e17\u2e1a\u2e3a\u2e3b\u2e40\u301c\u3030\u30a0\ufe31\ufe32\ufe58\ufe63\uff0d]"  # noqa: E501
_NUMBER = r"\d+(?:\.\d*)?"

_ADDRESSES = _rules(
    *((rf"\b(?:{scheme}:(?:/{{1,3}}|[A-Za-z0-9%])|{_HOST_AND_PATH})", "") for scheme in ("https?", "www"))
)
_CHARACTERS = _rules(
    (r"@\w+", ""),
    (r"[\u31c0-\u9fff]", ""),
    (f"{_DASH}+", "-"),
    ("[`´«»“”¨]", '"'),
    ("[‘’]", "'"),
    ("&quot;?", ""),
    ("&amp", ""),
)
_NUMBERS_AND_FILES = _rules(
    (r"\d{1,3}(?:\.\d{1,3}){3}", " "),
    (r"\d:\d{2}\s+\Z", ""),
    (r"\\n", " "),
    (r"#\d{1,3}\b", ""),
    (r"#\d{5,}\b", ""),
    (r"\b\d{6,}\b", ""),
    (rf"(?<!\S)\S+\.{_FILE_TYPE}", ""),
)
_PUNCTUATION = _rules(
    ("['\"]{2,}", '"'),
    (r"\.{2,}", " "),
    ("[" + re.escape("#®•©™&@·º½¾¿¡§~()[]{}|\\/*") + "]+", " "),
    (r"\s+\.\s+", " "),
)
_CODES_AND_ADVERTISING = _rules(
    (r"\b[A-Za-z]{1,3}\d{3,15}\b", ""),
    (rf"\b{_LETTERS}\d+{_LETTERS}\b", ""),
    (rf"\b\d+{_LETTERS}\d+\b", ""),
    (r"(?:worldwide\s+)?(?:free\s+)?shipping", ""),
    (r"(?:free\s)?download(?:\sfree)?", ""),
    (r"\bclick\s(?:for|on)\s\w+", ""),
    (rf"\b{_FILE_TYPE}(?:\simages?)?", ""),
    (r"\bpage\s+\d+\b", ""),
    (rf"\b\d*{_LETTERS}\d+{_LETTERS}\d[A-Za-z\d]*\b", " "),
    (rf"\b{_NUMBER}[xх×]{_NUMBER}\b", ""),
)
_SPACING_AND_ENDS = _rules(
    (r"(?<=\w)\s+:\s+", ": "),
    (r"(\D[,./])(?=\w)", r"\1 "),
    (r"\s+", " "),
    (r"\A['\"](.+)['\"]\Z", r"\1"),
    (r"\A['_,:;-]", ""),
    (r"['_,:+-]\Z", ""),
    (r"\A\.\S+\Z", ""),
)


def _without_markup(text: str) -> str:
    if "<" not in text and "&" not in text:
        return text
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Beautiful Soup remarks on text that looks like a file name
        try:
            return BeautifulSoup(text, "html.parser").get_text()
        except ParserRejectedMarkup:  # such as "<![x", which is then no markup at all
            return text


def clean_once(text: str) -> str:
    text = unquote_plus(text).strip().lower().replace("<person>", "person")
    text = _without_markup(_apply(_ADDRESSES, text))
    text = _apply(_CHARACTERS + _NUMBERS_AND_FILES + _PUNCTUATION, text)
    if text.count("-") + text.count("_") > 3:
        text = text.replace("-", " ").replace("_", " ")
    text = html.unescape(html.unescape(ftfy.fix_text(text))).strip()
    return _apply(_CODES_AND_ADVERTISING + _SPACING_AND_ENDS, text).strip()


def clean_caption(text: str, enabled: bool = True) -> str:
    """What the tokenizer is given. Without cleaning, the text is only lower-cased and trimmed."""
    if len(text) > MAX_CAPTION_LENGTH:
        raise UserError(
            f"The text that starts {text[:40]!r} has {len(text):,} characters; the limit is {MAX_CAPTION_LENGTH:,}.",
            "Shorten it.",
        )
    return clean_once(clean_once(text)) if enabled else text.lower().strip()


def caption_loss(text: str, cleans: bool) -> str | None:
    """Say what the English T5 does not get of a text, as far as that is known without its tokenizer."""
    if text.isascii() and _THREE_WORDS.search(text):  # cleaning takes too long for every row of a large table
        return None
    rest, unread = _CJK.subn("", text)
    if unread:
        if re.search(r"[^\W_]", rest):
            return f"T5 reads no Chinese, Japanese or Korean, so {unread} of its characters are lost"
        return "T5 reads no Chinese, Japanese or Korean, so nothing of it is left"
    return "nothing of it is left after cleaning" if cleans and text.strip() and not clean_caption(text) else None
