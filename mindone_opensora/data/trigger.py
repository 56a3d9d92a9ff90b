"""Puts a trigger word into captions."""

import re

# ai-toolkit's captions mark the word's place so.
_PLACEHOLDER = re.compile(r"\[ ?trigger(?:[ _-]?word)? ?\]", re.IGNORECASE)
_OTHER_PLACEHOLDER = "[name]"  # it may be ordinary text, so it counts only where there is a word


def has_placeholder(text: str) -> bool:
    return "[" in text and bool(_PLACEHOLDER.search(text))


def _whole_word(word: str) -> re.Pattern[str]:
    # Only Latin letters continue a word, since Chinese is written without spaces.
    return re.compile(rf"(?<!\w){re.escape(word)}(?!\w)", re.ASCII)


def as_class(text: str, word: str, class_word: str) -> str:
    """Put the class word in the trigger word's place."""
    return " ".join(_whole_word(word).sub(lambda _: class_word, text).split()).lstrip(", ")


def with_trigger(text: str, word: str | None, earlier_word: str | None = None) -> str:
    """The word takes the place of the placeholder or of `earlier_word`, or else goes in front. Empty text stays so."""
    if earlier_word and (not word or has_placeholder(text) or _OTHER_PLACEHOLDER in text):
        text = text.removeprefix(f"{earlier_word} ")
    if not (word and text):
        return text
    if earlier_word and not (earlier_word in word and _whole_word(word).search(text)):
        text = _whole_word(earlier_word).sub(lambda _: word, text)
    if has_placeholder(text) or _OTHER_PLACEHOLDER in text:
        return _PLACEHOLDER.sub(lambda _: word, text).replace(_OTHER_PLACEHOLDER, word)
    return text if _whole_word(word).search(text) else f"{word} {text}"
