import pytest
from architectures import dequantized_moe
from tiny_models import reference_gated_linear, reference_linear

from warploom import ops


@pytest.fixture(autouse=True)
def dequantized_products(monkeypatch, request):
    """These tests are about modules and models, so a plain torch product stands in, but in one file."""
    if request.path.name != "test_with_kernels.py":
        monkeypatch.setattr(ops, "gated_linear", reference_gated_linear)
        monkeypatch.setattr(ops, "linear", reference_linear)
        monkeypatch.setattr(ops, "moe", dequantized_moe)
