import pytest
import torch

import warploom as wl
from warploom.targets import MAIN_TARGETS


@pytest.fixture(params=[*MAIN_TARGETS, pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Where a test's tensors go. A simulated chip has two multiprocessors, which makes persistent kernels loop."""
    torch.manual_seed(0)
    with wl.simulate("sm_90a" if request.param == "cuda" else request.param, sms=2):
        yield "cuda" if request.param == "cuda" else "cpu"
