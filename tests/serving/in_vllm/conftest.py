"""These tests need vLLM, so only `make test-vllm` collects them."""

import os
import sys
import tempfile
from pathlib import Path

_scratch = tempfile.TemporaryDirectory(prefix="warploom-vllm-")
os.environ |= {
    "VLLM_USE_WARPLOOM": "1",
    "VLLM_CACHE_ROOT": _scratch.name,
    "VLLM_CONFIG_ROOT": _scratch.name,
    # Nothing is to leave this machine: no usage statistics, no search for its address, and ranks meet on loopback.
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
}
sys.path.insert(0, str(Path(__file__).parent))

import simulated_gpu  # noqa: E402, F401  (before anything else of vLLM's)
