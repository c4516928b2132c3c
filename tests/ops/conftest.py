import dataclasses

import pytest
import torch

import warploom as wl
from warploom.ops.operators import OPERATORS
from warploom.runtime import arguments
from warploom.targets import MAIN_TARGETS, TARGETS

# A later card runs the kernels of these targets too, built for its own instruction set.
STAND_INS = [pytest.param(f"cuda as {name}", marks=pytest.mark.gpu) for name in ("sm_80", "sm_89", "sm_120")]


def forget_layers():
    for product in OPERATORS.values():
        product.routes.clear()
        product.repeats.clear()
        product.layer.cache_clear()


@pytest.fixture
def fresh_layers():
    forget_layers()
    yield forget_layers
    forget_layers()


@pytest.fixture(params=[*MAIN_TARGETS, pytest.param("cuda", marks=pytest.mark.gpu), *STAND_INS])
def device(request, monkeypatch):
    """Where a test's tensors go. A simulated chip has two multiprocessors, which makes persistent kernels loop."""
    torch.manual_seed(0)
    place, _, other = request.param.partition(" as ")
    if other:
        real, wanted = arguments.device_target(0), TARGETS[other]
        if not wanted.features <= real.features:
            pytest.skip(f"{real} cannot run the kernels of {wanted}")
        stand_in = dataclasses.replace(real, features=wanted.features, shared_bytes=wanted.shared_bytes)
        monkeypatch.setattr(arguments, "device_target", lambda index: stand_in)
        request.getfixturevalue("fresh_layers")
    with wl.simulate("sm_90a" if place == "cuda" else place, sms=2):
        yield "cuda" if place == "cuda" else "cpu"
