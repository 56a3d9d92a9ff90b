"""CI also runs this file in a user's installation, whose `tokenizers` is newer than transformers allows."""

import json
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from mindone_opensora.base.errors import UserError
from mindone_opensora.encoders.tokenizer import END, UNKNOWN, open_vocabulary, whole_tokenizer

LETTERS = Path(__file__).parents[1] / "pipelines/wan/tokenizer/tokenizer.json"
A, B, C, SPACE, CAT = 3, 4, 5, 29, 34


@pytest.mark.parametrize(
    ("text", "ids"),
    [("ab 猫", [A, B, SPACE, CAT, END]), ("", [END]), ("a?", [A, UNKNOWN, END]), ("abcabcabc", [A, B, C, A, B, END])],
)
def test_a_text_is_cut_so_that_the_end_token_fits(text, ids):
    assert whole_tokenizer(LETTERS, 6)(text) == ids


def test_the_padding_and_the_cut_that_a_file_stores_are_ignored(tmp_path):
    padding = {"strategy": {"Fixed": 9}, "direction": "Left", "pad_id": 0, "pad_type_id": 0, "pad_token": "<pad>"}
    cut = {"direction": "Left", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
    stored = json.loads(LETTERS.read_bytes()) | {"padding": padding, "truncation": cut}
    (tmp_path / "tokenizer.json").write_text(json.dumps(stored))
    assert open_vocabulary(tmp_path / "tokenizer.json")("abcc") == [A, B, C, C]
    assert whole_tokenizer(tmp_path / "tokenizer.json", 4)("abcc") == [A, B, C, END]


def test_a_damaged_file_is_named(tmp_path):
    (tmp_path / "tokenizer.json").write_bytes(LETTERS.read_bytes()[:500])
    with pytest.raises(UserError, match=r"Cannot read the tokenizer .*tokenizer\.json"):
        open_vocabulary(tmp_path / "tokenizer.json")


@pytest.mark.slow
def test_a_published_t5_reads_alike_from_either_of_its_files(tmp_path):
    from mindone_opensora.config.encoders import TextConfig
    from mindone_opensora.encoders.text import TextEncoder

    prompts = ["A red kite climbs over the café, 4K.", "ﬁne ½ day 猫", "very " * 40, ""]
    found = []
    for vocabulary in ("spiece.model", "tokenizer.json"):
        (tmp_path / vocabulary).mkdir()
        for name in ("config.json", "model.safetensors", vocabulary):
            (tmp_path / vocabulary / name).symlink_to(hf_hub_download("google/flan-t5-small", name))
        config = TextConfig(t5_model_name_or_path=str(tmp_path / vocabulary), clean_captions=False)
        found.append(TextEncoder(config, 20).tokens(prompts)[0].tolist())
    assert found[0] == found[1] and len({tuple(row) for row in found[0]}) == len(prompts)
