"""Routing for a mixture of experts: a softmax over each token's logits, the best k, and weights that sum to 1."""

import math

import torch

import warploom as wl


class TopkRouting(wl.Script):
    """A warp routes a token, so that every reduction is by shuffles. Ties go to the lower expert."""

    def __init__(self, experts: int, k: int, renormalise: bool = True) -> None:
        self.experts, self.k, self.renormalise = experts, k, renormalise

    def __call__(self, logits: wl.GlobalTensor, ids: wl.GlobalTensor, weights: wl.GlobalTensor) -> None:
        self.assume(logits.shape[1] == self.experts)
        self.attrs.blocks = wl.cdiv(logits.shape[0], 4)
        self.attrs.warps = 4
        width = wl.cdiv(self.experts, self.target.warp_size) * self.target.warp_size  # so that every lane has work
        with self.split_warps(1) as warp:
            token = self.blockIdx.x * 4 + warp
            row = self.load_global(logits, offsets=[token, 0], shape=[width], fill=-math.inf).to(wl.float32)
            best, chosen = self.topk(row, self.k)  # a softmax keeps the order, and would only add ties
            shares = self.exp(best - best[0])
            total = self.sum(shares if self.renormalise else self.exp(row - best[0]))
            self.store_global(ids, chosen.to(ids.dtype), offsets=[token, 0])
            self.store_global(weights, (shares / total).to(weights.dtype), offsets=[token, 0])


def main(device: str) -> None:
    for experts, k, renormalise in (256, 8, True), (60, 4, False):
        logits = torch.randn(7, experts, device=device).bfloat16()
        ids, weights = torch.empty(7, k, dtype=torch.int32, device=device), torch.empty(7, k, device=device)
        TopkRouting(experts, k, renormalise)(logits, ids, weights)

        expected_ids = logits.sort(dim=1, descending=True, stable=True).indices[:, :k]
        expected = logits.float().softmax(dim=1).gather(1, expected_ids)
        assert torch.equal(ids.long(), expected_ids)
        torch.testing.assert_close(weights, expected / expected.sum(1, keepdim=True) if renormalise else expected)


if __name__ == "__main__":
    with wl.simulate():  # affects only CPU tensors
        main("cuda" if torch.cuda.is_available() else "cpu")
