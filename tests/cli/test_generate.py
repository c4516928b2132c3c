import re

import pytest
import torch
from tiny_models import reference_gated_linear, reference_linear, tiny_llama
from typer.testing import CliRunner

import warploom as wl
from warploom.cli.main import app


@pytest.fixture
def folder(tmp_path):
    """A model whose tokens are the words w0 to w95."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(96)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    template = "w7 {{ messages[0].content }} w8"
    PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template).save_pretrained(tmp_path)
    tiny_llama(eos_token_id=None).save_pretrained(tmp_path)
    return tmp_path


def invoke(*arguments):
    return CliRunner().invoke(app, ["generate", *map(str, arguments)])


@pytest.mark.parametrize(("options", "tokens"), [([], [7, 3, 14, 8]), (["--raw"], [3, 14])])
def test_the_answer_is_streamed_and_timed(options, tokens, folder, monkeypatch):
    monkeypatch.setattr(wl.ops, "linear", reference_linear)
    monkeypatch.setattr(wl.ops, "gated_linear", reference_gated_linear)
    outcome = invoke(folder, "w3 w14", "--quantize", "int4", "-n", 5, "--simulate", *options)
    model = wl.quantize_model(wl.from_pretrained(folder), "int4")
    expected = model.generate(torch.tensor([tokens]), max_new_tokens=5)[0, -5:]
    assert outcome.stdout.split() == [f"w{token}" for token in expected]
    assert re.search(r"5 tokens: the first after .* s, then .* tokens a second", outcome.stderr)


def test_mistakes_are_named(folder, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for arguments, message in [
        ((folder, "w3"), "needs a GPU"),
        ((folder, "w3", "--quantize", "int3"), "not 'int3'"),
        ((folder, "", "--raw", "--simulate"), "makes no tokens"),
        ((folder / "none", "w3", "--simulate"), "cannot load a tokenizer"),
    ]:
        outcome = invoke(*arguments)
        assert outcome.exit_code == 1 and message in outcome.stderr


@pytest.mark.gpu
def test_on_a_gpu(folder):
    outcome = invoke(folder, "w3 w14", "--quantize", "int4", "-n", 20)
    assert len(outcome.stdout.split()) == 20 and "without a CUDA graph" not in outcome.stderr
