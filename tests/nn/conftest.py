import pytest
from tiny_models import reference_linear

from warploom import ops


@pytest.fixture(autouse=True)
def dequantized_products(monkeypatch):
    """These tests are about modules and models, so a plain torch product stands in for the kernels."""
    monkeypatch.setattr(ops, "linear", reference_linear, raising=False)
