"""Hazard tests come in twins: one kernel whose constant `fixed` puts the missing piece in."""

import pytest
import torch

import warploom as wl


def ramp(*shape, dtype=torch.float32):
    return (torch.arange(torch.Size(shape).numel()) % 61).reshape(shape).to(dtype)


def integers(*shape):
    """Small whole numbers, whose products sum exactly in any order."""
    return torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(sum(shape))).float()


def report(error, kernel, *args, target="sm_90a", sms=None):
    with wl.simulate(target, sms=sms), pytest.raises(error) as caught:
        kernel(*args)
    return str(caught.value)


def twins(error, kernel, x, expected, *, says, target="sm_90a", sms=None):
    """`kernel(fixed, x, y)` is reported in all these words, and once fixed it leaves `expected` in `y`."""
    text = report(error, kernel, False, x, torch.zeros_like(expected), target=target, sms=sms)
    assert not [words for words in says if words not in text], text
    y = torch.zeros_like(expected)
    with wl.simulate(target, sms=sms):
        kernel(True, x, y)
    assert torch.equal(y, expected)
