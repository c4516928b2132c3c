"""Starts vLLM as one of its workers does, loads a model through its loaders, and runs that on the simulator."""

import faulthandler
import gc
import sys
import tempfile
from contextlib import contextmanager

import plain_kernels  # noqa: F401
import simulated_gpu
import torch
import vllm.compilation.passes.pass_manager  # noqa: F401  (on a GPU, it would import passes over CUDA kernels)
from vllm import ModelRegistry, distributed
from vllm.config import get_current_vllm_config, set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.kernels.linear import LinearKernel
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.models.gpt_oss import GptOssForCausalLM
from vllm.model_executor.models.llama import LlamaForCausalLM
from vllm.model_executor.models.qwen3_moe import Qwen3MoeForCausalLM
from vllm.v1.worker.workspace import init_workspace_manager

PATIENCE = 300  # seconds, after which a rank is taken to be waiting for ever
OPTIONS = {
    "skip_tokenizer_init": True,
    "max_model_len": 16,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 16,
    "distributed_executor_backend": "mp",
    "compilation_config": {"mode": 0, "cudagraph_mode": "NONE", "custom_ops": ["none"]},
    "kernel_config": {"enable_jit_warmup": False},
}

for architecture in LlamaForCausalLM, Qwen3MoeForCausalLM, GptOssForCausalLM:
    ModelRegistry.register_model(architecture.__name__, architecture)  # or vLLM inspects it in a slow new process
init_workspace_manager(torch.device("cpu"))
gc.freeze()  # vLLM collects garbage as it loads each model, and would search all that was imported


@contextmanager
def worker(folder, target="sm_90a", rank=0, ranks=1, meeting=None, **options):
    """Takes the options of `vllm serve`. `EngineArgs` loads the plug-ins, as it does there."""
    config = EngineArgs(model=str(folder), **OPTIONS | options).create_engine_config()
    with tempfile.TemporaryDirectory() as alone, set_current_vllm_config(config):
        parallel = config.parallel_config
        parallel.data_parallel_rank = parallel.data_parallel_index = rank // parallel.tensor_parallel_size
        torch.distributed.init_process_group("gloo", f"file://{meeting or alone}/ranks", world_size=ranks, rank=rank)
        try:
            distributed.init_distributed_environment(ranks, rank, local_rank=rank, backend="gloo")
            distributed.initialize_model_parallel(parallel.tensor_parallel_size)
            with simulated_gpu.nvidia(target), torch.no_grad():
                yield config
        finally:
            distributed.destroy_model_parallel()
            distributed.destroy_distributed_environment()


def on_two_ranks(test, folder, **options):
    """Calls `test(rank)` in each of two workers."""

    def work(rank):
        faulthandler.dump_traceback_later(PATIENCE, exit=True, file=sys.__stderr__)
        with worker(folder, rank=rank, ranks=2, meeting=meeting, **options):
            test(rank)

    gc.collect()  # a child that collected an old process group would wait for threads that it does not have
    with tempfile.TemporaryDirectory() as meeting:
        torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")


def load():
    return get_model(vllm_config=get_current_vllm_config())


def step(tokens):
    return set_forward_context(None, get_current_vllm_config(), num_tokens=tokens)


def logits(model, ids):
    with step(len(ids)):
        return model.compute_logits(model(input_ids=ids, positions=torch.arange(len(ids))))


def kernel_of(layer):
    """What vLLM chose for a linear layer, or the class that it chose for experts."""
    method = getattr(layer, "scheme", None) or layer.quant_method
    return getattr(method, "experts_cls", None) or next(v for v in vars(method).values() if isinstance(v, LinearKernel))


def difference(found, expected):
    return ((found.float() - expected).abs().max() / expected.abs().max()).item()
