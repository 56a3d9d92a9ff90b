"""Text to T5's token ids."""

import re
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import sentencepiece

from mindone_opensora.base.errors import UserError

PAD, END, FIRST_WORD = 0, 1, 3
Vocabulary = Callable[[str], list[int]]


def sentence_pieces(path: Path) -> Vocabulary:
    try:
        return sentencepiece.SentencePieceProcessor(model_proto=path.read_bytes()).encode
    except (OSError, RuntimeError) as error:
        raise UserError(
            f"Cannot read the tokenizer {path}: {error}.", "Put T5's spiece.model beside its weights."
        ) from error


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
    length = max_length if pad_to_max else max(map(len, rows))
    ids = np.array([row + [PAD] * (length - len(row)) for row in rows], np.int32)
    return ids, (np.arange(length) < np.array([len(row) for row in rows])[:, None]).astype(np.int32)
