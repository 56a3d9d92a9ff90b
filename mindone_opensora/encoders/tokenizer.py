"""Text to T5's token ids."""

import re
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import sentencepiece
import tokenizers

from mindone_opensora.base.errors import UserError

PAD, END, UNKNOWN, FIRST_WORD = 0, 1, 2, 3
_UNCUT = 2**31 - 1  # tokenizers 1.0 loses a length that a double cannot hold
Vocabulary = Callable[[str], list[int]]


def sentence_pieces(path: Path, contents: bytes | None = None) -> Vocabulary:
    """`contents` is the model, if it is stored inside another file."""
    try:
        return sentencepiece.SentencePieceProcessor(model_proto=contents or path.read_bytes()).encode
    except (OSError, RuntimeError) as error:
        raise UserError(
            f"Cannot read the tokenizer {path}: {error}.", "Put T5's spiece.model or tokenizer.json beside its weights."
        ) from error


def whole_tokenizer(path: Path, max_length: int, adds_end: bool = True) -> Vocabulary:
    """Read a tokenizer.json. Unlike the others, it cuts a text and adds the end token itself."""
    try:
        tokenizer = tokenizers.Tokenizer.from_file(str(path))
        # A new installation gets version 1, and one that shares its environment with transformers gets 0.x.
        if tokenizers.__version__.startswith("0."):
            tokenizer.no_padding()
            tokenizer.enable_truncation(max_length)
        else:
            tokenizer.padding, tokenizer.truncation = None, tokenizers.Truncation(max_length=max_length)
            tokenizer = tokenizer.compile()
    except Exception as error:  # the library raises nothing narrower
        raise UserError(f"Cannot read the tokenizer {path}: {error}.", "Download or copy it again.") from error
    return lambda text: list(tokenizer.encode(text, add_special_tokens=adds_end).ids)


def open_vocabulary(path: Path) -> Vocabulary:
    """Read a tokenizer.json or a spiece.model. Either gives a text's ids uncut, and without the end token."""
    return whole_tokenizer(path, _UNCUT, adds_end=False) if path.suffix == ".json" else sentence_pieces(path)


def hashed_words(size: int) -> Vocabulary:
    """For a randomly initialised encoder, which has no vocabulary to download."""
    return lambda text: [
        FIRST_WORD + zlib.crc32(word.encode()) % (size - FIRST_WORD) for word in re.findall(r"\w+|[^\w\s]", text)
    ]


def tokenize(
    vocabulary: Vocabulary, texts: Sequence[str], max_length: int, pad_to_max: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Ids and their mask. Texts are cut so that the end token fits, and padded to the longest."""
    rows = [vocabulary(text)[: max_length - 1] + [END] for text in texts]
    return padded(rows, max_length if pad_to_max else max(map(len, rows)))


def padded(rows: Sequence[list[int]], length: int) -> tuple[np.ndarray, np.ndarray]:
    ids = np.array([row + [PAD] * (length - len(row)) for row in rows], np.int32)
    return ids, (np.arange(length) < np.array([len(row) for row in rows])[:, None]).astype(np.int32)
