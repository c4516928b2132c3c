"""Makes transformers' `generate` replay each decoding step as one CUDA graph.

Launching a step's thousand kernels from Python takes several times longer than running them. `generate` keeps its loop,
its sampling and its stopping rules; we give it a cache that stays in place, and a step function that replays.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from warploom.errors import ArgumentError, ArgumentTypeError, Error
from warploom.nn.fusing import fused
from warploom.nn.joining import join_layers
from warploom.nn.surgery import Model


def speed_up(model: Model, *, batch_size: int = 1, max_length: int = 512, fuse: bool = True) -> Model:
    """Make a transformers model's `generate` fast, in place. Call it last, once the model is on its GPU.

    Layers are joined as by `join_layers`, and decoding runs as a CUDA graph over a static cache. The graph for
    `batch_size` sequences of up to `max_length` tokens is made now, and any other when it is first needed.
    `fuse` compiles norms, routers and the rotary embedding with `torch.compile`, which takes some seconds.
    """
    target: Any = getattr(model, "get_base_model", lambda: model)()  # below peft's wrapper
    _check(target)
    if batch_size < 1 or max_length < 1:
        raise ArgumentError(f"`batch_size` and `max_length` must be at least 1, not {batch_size} and {max_length}")
    decoder = _Decoder(join_layers(target), max_length, fuse)
    hooks = {
        "generate": decoder.generate,
        "_prepare_cache_for_generation": decoder.prepare_cache,
        "get_compiled_call": decoder.step_function,
    }
    vars(target).update(hooks)
    try:
        if target.device.type == "cuda":
            decoder.warm_up(batch_size)
    except BaseException:
        for name in hooks:
            del vars(target)[name]
        raise
    return model


def _check(model: Any) -> None:
    from transformers import StaticCache
    from transformers.cache_utils import StaticLayer, StaticSlidingWindowLayer

    name = type(model).__name__
    if not hasattr(model, "_prepare_cache_for_generation") or model.config.is_encoder_decoder:
        raise ArgumentTypeError(f"the model must be a decoder-only transformers model with `generate`, not {name}")
    if (attention := model.config._attn_implementation) not in ("sdpa", "eager"):
        raise ArgumentError(f"a CUDA graph needs `attn_implementation` 'sdpa' or 'eager', not {attention!r}")
    if len({each.device for each in chain(model.parameters(), model.buffers())}) > 1:
        raise ArgumentError(f"a CUDA graph needs the whole of {name} on one device")
    if not model._supports_default_dynamic_cache() or not all(
        type(layer) in (StaticLayer, StaticSlidingWindowLayer) for layer in StaticCache(model.config, 1).layers
    ):
        raise ArgumentError(f"{name} keeps more than keys and values between steps, which a CUDA graph cannot follow")
    if not model._can_compile_fullgraph:  # some of these would attend to the empty part of a static cache
        raise ArgumentError(f"transformers does not vouch for {name} as one graph over a static cache")


class _Decoder:
    """A model's one cache, and the graph that reads it."""

    def __init__(self, model: Any, usual_length: int, fuse: bool) -> None:
        self.model, self.usual_length, self.fuse = model, usual_length, fuse
        self.turn = threading.RLock()  # calls from several threads would write to one cache
        self.cache: Any = None
        self.made_for: object = None  # the sizes of the cache, and the model's state
        self.graph: _Graph | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Decoder, (self.model, self.usual_length, self.fuse)

    def warm_up(self, batch_size: int) -> None:
        tokens = torch.zeros(batch_size, 2, dtype=torch.long, device=self.model.device)
        plain = {"do_sample": False, "num_beams": 1, "pad_token_id": 0, "attention_mask": torch.ones_like(tokens)}
        self.generate(tokens, max_new_tokens=2, min_new_tokens=2, **plain)

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        with self.turn:
            return type(self.model).generate(self.model, *args, **kwargs)

    def prepare_cache(self, config: Any, inputs: dict[str, Any], mode: Any, batch_size: int, length: int) -> None:
        """Takes the place of the cache that transformers makes, unless the caller chose one or is to be given it."""
        from transformers import DynamicCache

        given = {name for name, value in inputs.items() if value is not None}
        type(self.model)._prepare_cache_for_generation(self.model, config, inputs, mode, batch_size, length)
        wants_its_own = config.cache_implementation or config.return_dict_in_generate or config.prefill_chunk_size
        if mode in ("greedy_search", "sample") and not (wants_its_own or config.is_assistant):
            for name in inputs.keys() - given:
                if type(inputs[name]) is DynamicCache:
                    inputs[name] = self._empty_cache(batch_size * config.num_return_sequences, length)

    def _empty_cache(self, batch_size: int, length: int) -> Any:
        from transformers import StaticCache
        from transformers.cache_utils import StaticLayer

        # Attention reads the whole cache, so it is no longer than it need be.
        length = self.usual_length if length <= self.usual_length else 1 << (length - 1).bit_length()
        wanted = batch_size, length, _recorded_state(self.model), torch.is_inference_mode_enabled()
        if wanted == self.made_for:
            self.cache.reset()
        else:
            self.made_for, self.graph, self.cache = wanted, None, StaticCache(self.model.config, length)
            # A sliding layer counts its tokens in Python, which a replay would not see. The mask keeps the window.
            self.cache.layers = [StaticLayer(length) for _ in self.cache.layers]
        return self.cache

    def step_function(self, compile_config: Any) -> Callable[..., Any]:
        def step(**inputs: Any) -> Any:
            if not any(value is self.cache for value in inputs.values()):
                return type(self.model).get_compiled_call(self.model, compile_config)(**inputs)
            if self.graph is not None and self.graph.takes(inputs):
                return self.graph.replay(inputs)
            with fused(self.model, self.fuse):
                outputs = self.model(**inputs)  # which also compiles what the step needs
                self.graph = _Graph(self.model, inputs)
            return outputs

        return step


def _recorded_state(model: nn.Module) -> list[object]:
    """What a recording depends on: where tensors lie, and modules' own settings, such as hooks and active adapters."""

    def summary(value: object) -> object:
        if isinstance(value, dict):
            return [(key, summary(each)) for key, each in value.items()]
        if isinstance(value, list):
            return list(map(summary, value))
        if isinstance(value, Tensor):
            return value.data_ptr()
        return value if isinstance(value, int | float | str) else id(value)

    kinds = dict | list | int | float | str
    settings = (setting for module in model.modules() for setting in vars(module).items())
    return [(name, summary(value)) for name, value in settings if isinstance(value, kinds) and value]


class _Graph:
    """`model(**inputs)`, recorded but not run."""

    def __init__(self, model: Any, inputs: dict[str, Any]) -> None:
        leaves, self.structure = tree_flatten(inputs)
        self.leaves = [leaf.clone() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        self.graph = torch.cuda.CUDAGraph()
        try:
            with torch.cuda.device(model.device):
                with torch.cuda.graph(self.graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
                    self.outputs = model(**tree_unflatten(self.leaves, self.structure))
        except RuntimeError as error:
            raise Error(f"a step of {type(model).__name__} cannot be recorded as a CUDA graph: {error}") from error

    def takes(self, inputs: dict[str, Any]) -> bool:
        leaves, structure = tree_flatten(inputs)
        return structure == self.structure and all(
            isinstance(new, Tensor) and new.shape == old.shape if isinstance(old, Tensor) else new is old or new == old
            for new, old in zip(leaves, self.leaves)
        )

    def replay(self, inputs: dict[str, Any]) -> Any:
        for new, old in zip(tree_flatten(inputs)[0], self.leaves):
            if isinstance(old, Tensor):
                old.copy_(new)
        self.graph.replay()
        return self.outputs
