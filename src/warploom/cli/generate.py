"""`warploom generate`: loads a model, streams its answer to a prompt, and says how fast it came."""

from __future__ import annotations

import contextlib
import sys
import time
from importlib.util import find_spec
from typing import Any

import torch

from warploom import nn
from warploom.errors import ArgumentError, Error
from warploom.quant.quantizers import check_recipe
from warploom.runtime.modes import simulate


def run(name: str, prompt: str, kind: str | None, max_new_tokens: int, raw: bool, simulated: bool) -> None:
    if kind is not None:
        check_recipe(kind, 128)
    if find_spec("transformers") is None:
        raise ArgumentError("this needs transformers: install the extra, pip install '.[hf]'")
    if not simulated and not torch.cuda.is_available():
        raise ArgumentError("this needs a GPU, and torch sees none; --simulate runs a very small model without one")
    device = "cpu" if simulated else "cuda"
    tokenizer, inputs = _encode(name, prompt, raw)

    model = nn.from_pretrained(name)
    if kind is not None:
        nn.quantize_model(model.to(device), kind)
    model.to(device)
    with simulate() if simulated else contextlib.nullcontext():
        _say("Compiling")
        try:
            nn.speed_up(model, max_length=inputs["input_ids"].shape[1] + max_new_tokens)
        except Error as error:
            _say(f"Decoding without a CUDA graph: {error}")
        times = _stream(model, tokenizer, {key: value.to(device) for key, value in inputs.items()}, max_new_tokens)

    start, first, last = times[0], times[1], times[-1]
    rate = f", then {(len(times) - 2) / (last - first):.1f} tokens a second" if len(times) > 2 else ""
    _say(f"{len(times) - 1} tokens: the first after {first - start:.2f} s{rate}")


def _encode(name: str, prompt: str, raw: bool) -> tuple[Any, dict[str, torch.Tensor]]:
    from transformers import AutoTokenizer

    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise ArgumentError(f"cannot load a tokenizer from {name}: {error}") from None
    if raw or not tokenizer.chat_template:
        encoded = tokenizer(prompt, return_tensors="pt")
    else:
        chat = [{"role": "user", "content": prompt}]
        encoded = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    tokens = encoded["input_ids"]
    if not tokens.numel():
        raise ArgumentError(f"the tokenizer of {name} makes no tokens of the prompt {prompt!r}")
    return tokenizer, {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}


def _stream(model: Any, tokenizer: Any, inputs: dict[str, torch.Tensor], max_new_tokens: int) -> list[float]:
    """Prints the text as it comes. Returns when the prompt went in, and when each token came out."""
    from transformers import TextStreamer

    times = []

    class TimedStreamer(TextStreamer):
        def put(self, value: torch.Tensor) -> None:
            times.append(time.perf_counter())
            super().put(value)

    streamer = TimedStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    model.generate(**inputs, max_new_tokens=max_new_tokens, streamer=streamer)
    return times


def _say(progress: str) -> None:
    print(progress, file=sys.stderr, flush=True)
