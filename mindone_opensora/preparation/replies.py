"""Tells a model's caption from whatever else it may reply."""

import re

LONGEST = 9000  # characters, which leaves room for a trigger word
_OPENING = re.compile(
    r"^(?:in (?:the|this) (?:video|clip|image|picture|photo),"
    r"|(?:the|this|these) (?:video|clip|image|picture|photo|frame)s? (?:show|depict|feature|capture|display)s?)\s+",
    re.IGNORECASE,
)
_THOUGHTS = r"(?:think|thinking|thought|reasoning)[>\]▷]"
_THOUGHTS_START = re.compile(rf"[<\[◁]{_THOUGHTS}", re.IGNORECASE)
_THOUGHTS_END = re.compile(rf"[<\[◁]/{_THOUGHTS}", re.IGNORECASE)
_WRAPPING = re.compile(r"</?answer>|<\|\w{1,30}\|>|[\x00-\x1f\ud800-\udfff]")
_JSON = re.compile(r"""\{\s*["'][\w ]{1,40}["']\s*:|^\[\s*["{]""")
_DECLINING = re.compile(
    r"(?:I['’]m sorry|I am sorry|sorry,|I apologi[sz]e|as an AI\b|I can(?:not|['’]t)\b"
    r"|I(?:['’]m| am) (?:unable|not able)|很?抱歉|对不起|我无法)",
    re.IGNORECASE,
)


def tidy(reply: str) -> str:
    """One line, without a reasoning model's thoughts or a stock opening. Thoughts that never end leave nothing."""
    answer = _THOUGHTS_END.split(reply)[-1]
    if _THOUGHTS_START.search(answer):
        return ""
    text = " ".join(_WRAPPING.sub(" ", answer).split())
    rest = _OPENING.sub("", text)
    return text if rest == text else rest[:1].upper() + rest[1:]


def objection(text: str, may_be_json: bool) -> str | None:
    """Why a tidied reply is no caption."""
    if len(text) > LONGEST:
        return "the reply is too long; ask for less in caption_prompt"
    if "```" in text or (_JSON.search(text) and not may_be_json):
        return "the reply is JSON or code; ask for plain text in caption_prompt"
    if _THOUGHTS_START.search(text):
        return "the reply holds the model's thoughts"
    return "the model declined to describe it" if _DECLINING.match(text) else None
