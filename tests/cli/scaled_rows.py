"""A module that calls nothing, whose kernel takes a NamedTuple, an optional tensor and a scalar."""

from typing import NamedTuple

import torch

import warploom as wl


class Rows(NamedTuple):
    values: wl.GlobalTensor
    scales: wl.GlobalTensor | None


@wl.autotune("columns", [8, 16])
class Scale(wl.Script):
    def __init__(self, columns: int = 8) -> None:
        self.columns = columns

    def __call__(self, x: Rows, out: wl.GlobalTensor, factor: wl.float32) -> None:
        self.attrs.blocks, self.attrs.warps, row = out.shape[0], 1, self.blockIdx.x
        for left in range(0, out.shape[1], self.columns):
            tile = self.load_global(x.values, offsets=[row, left], shape=[self.columns]) * factor
            if x.scales is not None:
                tile *= x.scales[row].item()
            self.store_global(out, tile.to(out.dtype), offsets=[row, left])


def scaled(x: torch.Tensor, scales: torch.Tensor | None) -> torch.Tensor:
    out = torch.empty_like(x)
    Scale()(Rows(x, scales), out, 2.0)
    return out
