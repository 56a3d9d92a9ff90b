"""Lets a test put its own flags after a shared command line, which a command would refuse as repeats."""

from itertools import accumulate

_REPEATED_ON_PURPOSE = ("--lora_path", "--lora_path_2", "--lora_strength", "--lora_strength_2", "--prompt", "--")


def overridden(words):
    """Return the words as text, with only the last of each flag and its values."""
    words = list(map(str, words))
    starts = accumulate((at if word.startswith("--") or word == "-c" else 0 for at, word in enumerate(words)), max)
    flags = [word.partition("=")[0] for word in words]
    return [
        word
        for word, start in zip(words, starts, strict=True)
        if flags[start][:1] != "-" or flags[start] in _REPEATED_ON_PURPOSE or flags[start] not in flags[start + 1 :]
    ]
