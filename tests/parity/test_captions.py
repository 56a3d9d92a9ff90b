"""Caption cleaning and prompt handling against Open-Sora 1.1 and 1.2."""

import pytest

from mindone_opensora.base.errors import UserError
from mindone_opensora.conditioning.mask_strategy import continue_strategy
from mindone_opensora.data.captions import clean_caption, clean_once
from mindone_opensora.sampling.prompts import Prompt, add_suffixes, loop_texts, split_json
from tests.reference_cases import each_case, find_cases

CLEANING = find_cases("text", lambda meta: any("once" in row for row in meta.get("cases", ())))
UNSET = {"reference_path": "", "mask_strategy": ""}  # as upstream gives them


@pytest.mark.parametrize("row", [row for case in CLEANING for row in case["cases"]])
def test_cleaning(row):
    assert clean_once(row["input"]) == row["once"]
    assert clean_caption(row["input"]) == row["output"]
    assert clean_caption(row["input"], enabled=False) == row["disabled"]


@each_case("text", having="suffixes", upstream="v1.2")
def test_suffixes(case):
    for row in case["suffixes"]:
        assert add_suffixes(row["prompt"], **row["options"]) == row["result"]


@each_case("text", having="json_in_prompt", upstream="v1.2")
def test_trailing_json(case):
    for row in case["json_in_prompt"]:
        if "error" in row["result"]:
            with pytest.raises(UserError):
                split_json(row["prompt"])
        else:
            text, settings = split_json(row["prompt"])
            assert {"text": text} | UNSET | settings == row["result"]


@each_case("text", having="json_in_prompt", upstream="v1.1")
def test_trailing_json_in_1_1(case):
    for row in case["json_in_prompt"]:
        if "error" not in row["result"]:
            known = {key: value for key, value in row["result"]["fields"].items() if key in UNSET}
            assert split_json(row["prompt"], lenient=True) == Prompt(row["result"]["text"], known)
        elif "{" in row["prompt"]:
            with pytest.raises(UserError):
                split_json(row["prompt"], lenient=True)
        else:  # upstream fails on square brackets
            assert split_json(row["prompt"], lenient=True) == Prompt(row["prompt"], {})


def tokenizer_texts(row):
    return list(map(clean_caption, loop_texts(split_json(row["prompt"]).text, row["loops"], **row.get("options", {}))))


@each_case("text", having="pipeline", upstream="v1.2")
def test_text_of_each_loop(case):
    for row in case["pipeline"]:
        assert tokenizer_texts(row) == row["per_loop"]


@each_case("text", having="loops", upstream="v1.1")
def test_text_of_each_loop_in_1_1(case):
    for row in case["loops"]:
        if isinstance(row["per_loop"], list):
            assert tokenizer_texts(row) == row["per_loop"]
        else:  # upstream fails on a segment beyond the last loop
            assert len(tokenizer_texts(row)) == row["loops"]


@each_case("text", having="continuation_strategy", upstream="v1.2")
def test_continuation(case):
    for row in case["continuation_strategy"]:
        keys = ("strategy", "loop", "existing_references", "condition_frame_length", "condition_frame_edit")
        assert continue_strategy(*(row[key] for key in keys)) == row["result"]
