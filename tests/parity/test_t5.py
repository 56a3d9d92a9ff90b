import numpy as np
import pytest
from mindspore import Tensor

from mindone_opensora import load_model
from mindone_opensora.config.encoders import TextConfig
from mindone_opensora.encoders.text import TextEncoder
from mindone_opensora.encoders.tokenizer import tokenize
from tests.reference_cases import assert_close, each_case

pytestmark = [pytest.mark.usefixtures("graph_mode"), pytest.mark.slow]  # downloads the published weights


@each_case("text", "t5")
def test_published_weights(case, monkeypatch):
    # The case's prompts reach the tokenizer as written, and even clean_captions=False lower-cases them.
    monkeypatch.setattr("mindone_opensora.encoders.text.clean_caption", lambda text, *_: text)
    data, length = case.tensors, case["model_max_length"]
    encoder = TextEncoder(TextConfig(t5_model_name_or_path=case["model"]), length)
    ids, mask = tokenize(encoder.vocabulary, case["prompts"], length, pad_to_max=True)
    assert np.array_equal(ids, data["out.input_ids"]) and np.array_equal(mask, data["out.mask"])
    assert_close(load_model(case["model"])(Tensor(ids), Tensor(mask)), data["out.y"][:, 0])
    for embedding, expected, real in zip(encoder.embed(case["prompts"]), data["out.y"][:, 0], mask, strict=True):
        assert_close(embedding, expected[real == 1])
