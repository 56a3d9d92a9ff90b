"""Caption cleaning. The released models learnt from text cleaned this way, so its oddities are kept.

It was made for text from the web, and deletes whatever looks like a code, a name or an advertisement. Trigger words
look like that, so a caption that may hold one can be cleaned without those rules.
"""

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
_READABLE = re.compile(r"[0-9A-Za-z\u00c0-\u024f\u0400-\u04ff\uff10-\uff19\uff21-\uff3a\uff41-\uff5a]")  # to T5
_THREE_WORDS = re.compile(r"(?:^| )[A-Za-z]+ [A-Za-z]+ [A-Za-z]+\b")
_LETTERS = "[A-Za-z]+"
_FILE_TYPE = "(?:png|jpe?g|bmp|webp|eps|pdf|apk|mp4)"
_HOST_AND_PATH = r"[A-Za-z0-9.-]+\.(?:com|co|ru|net|org|edu|gov|it)[\w/-]*\b/?(?!@)"
_DASH = r"[-\u058a\u05be\u1400\u1806\u2010-\u2015\u2e17\u2e1a\u2e3a\u2e3b\u2e40\u301c\u3030\u30a0\ufe31\ufe32\ufe58\ufe63\uff0d]"  # noqa: E501
_NUMBER = r"\d+(?:\.\d*)?"

_ADDRESSES = _rules(
    *((rf"\b(?:{scheme}:(?:/{{1,3}}|[A-Za-z0-9%])|{_HOST_AND_PATH})", "") for scheme in ("https?", "www"))
)
_USER_NAMES = _rules((r"@\w+", ""))
_CHARACTERS = _rules(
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
# In place of the rules that delete words:
_LINKS_AND_TAGS = _rules(
    (r"\b(?:https?://|www\.)\S+", ""),
    (r"</?(?:a|b|br|div|em|h[1-6]|i|img|li|p|span|strong|u|ul)(?:\s[^<>]*|/)?>", " "),
    (r"[<>]|\\n", " "),
)
_AT_RISK = re.compile(
    r"[<@_]|&lt|[^\W\d]\d|\d[^\W\d]|\d×|\d{6}|#\d|\d\.\d+\.\d|\d:\d\d|shipping|download|click\s|page\s+\d"
    rf"|\b{_FILE_TYPE}|\.(?:com|co|ru|net|org|edu|gov|it)"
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
    text = _apply(_USER_NAMES + _CHARACTERS + _NUMBERS_AND_FILES + _PUNCTUATION, text)
    if text.count("-") + text.count("_") > 3:
        text = text.replace("-", " ").replace("_", " ")
    text = html.unescape(html.unescape(ftfy.fix_text(text))).strip()
    return _apply(_CODES_AND_ADVERTISING + _SPACING_AND_ENDS, text).strip()


def _clean_and_keep_words(text: str) -> str:
    text = html.unescape(html.unescape(ftfy.fix_text(unquote_plus(text)))).lower().replace("<person>", "person")
    text = _apply(_LINKS_AND_TAGS + _CHARACTERS + _PUNCTUATION, text)
    if text.count("-") > 3:
        text = text.replace("-", " ")
    return _apply(_SPACING_AND_ENDS, text.strip()).strip()


def has_words_at_risk(text: str) -> bool:
    """Whether the original cleaning may delete a word. For all other texts `keeps_words` changes nothing."""
    return _AT_RISK.search(text.lower()) is not None


def clean_caption(text: str, enabled: bool = True, keeps_words: bool = False) -> str:
    """What the tokenizer is given. Without cleaning, the text is only lower-cased and trimmed."""
    if len(text) > MAX_CAPTION_LENGTH:
        raise UserError(
            f"The text that starts {text[:40]!r} has {len(text):,} characters; the limit is {MAX_CAPTION_LENGTH:,}.",
            "Shorten it.",
        )
    if not enabled:
        return text.lower().strip()
    return _clean_and_keep_words(text) if keeps_words and has_words_at_risk(text) else clean_once(clean_once(text))


def whole_loss(text: str, cleans: bool, keeps_words: bool = False) -> str | None:
    """Say why the English T5 gets nothing of a text, if that is so."""
    if _THREE_WORDS.search(text) or not text.strip():  # cleaning takes too long for every row of a large table
        return None
    if not _READABLE.search(text):
        script = "no Chinese, Japanese or Korean" if _CJK.search(text) else "none of its characters"
        return f"T5 reads {script}, so nothing of it is left"
    if cleans and not _READABLE.search(clean_caption(text, keeps_words=keeps_words)):
        return "nothing of it is left after cleaning"
    return None


def caption_loss(text: str, cleans: bool, keeps_words: bool = False) -> str | None:
    """Say what the English T5 does not get of a text, as far as that is known without its tokenizer."""
    if loss := whole_loss(text, cleans, keeps_words):
        return loss
    unread = 0 if text.isascii() else len(_CJK.findall(text))
    return f"T5 reads no Chinese, Japanese or Korean, so {unread} of its characters are lost" if unread else None
