"""A kernel with regions, jumps out of them, and on NVIDIA two consumers with a ring each."""

import torch

import warploom as wl
from warploom.pipeline import Ring


class Jumps(wl.Script):
    def doubled(self, tile):
        with self.region("double"):
            return tile * 2

    def __call__(self, laps: wl.int32, x: ~wl.float32):
        self.attrs.blocks, self.attrs.warps = 5, 2
        with self.region("load"):
            size = 64  # a region is no block: this stays a constant, and outlives it
            view = self.global_view(x, shape=[5, size])
            tile = self.load_global(view, offsets=[self.blockIdx.x, 0], shape=[size])
        for lap in range(laps):
            with self.region("lap"):
                if lap == 1:
                    continue
                if lap == 4:
                    break
                tile = self.doubled(tile)
                self.sync()
        with self.region("store"):
            self.store_global(view, tile, offsets=[self.blockIdx.x, 0])
            if self.blockIdx.x == 0:
                return
            self.sync()


class TwoRings(wl.Script):
    def __call__(self, x: ~wl.float32, y: ~wl.float32):
        self.attrs.blocks, self.attrs.warps = 1, 12
        source, target = self.global_view(x, shape=[6, 16, 32]), self.global_view(y, shape=[2, 16, 32])
        first = Ring(2, consumer_warps=8)
        second = Ring(2, consumer_warps=8)
        rings = [(ring, ring.tiles(wl.float32, [16, 32]), ring.cursor()) for ring in (first, second)]
        with self.region("produce"), self.warp_group(8, 4):
            self.set_registers(40)
            with self.single_warp():
                for step in range(6):
                    for ring, tiles, cursor in rings:
                        for stage, full in ring.fill(cursor):
                            with self.region("issue"):
                                self.tma.global_to_shared(
                                    src=source, dst=tiles[stage], offsets=[step, 0, 0], mbarrier=full
                                )
        with self.region("consume"), self.warp_group(0, 8), self.split_warps(4) as consumer:
            self.set_registers(232)
            total = self.register_tensor(dtype=wl.float32, shape=[16, 32], init=0)
            for _ in range(6):
                for ring, tiles, cursor in rings:
                    stage = ring.take(cursor)
                    total += self.load_shared(tiles[stage])
                    ring.release(stage)
            self.store_global(target, total, offsets=[consumer, 0, 0])


def jumps(device):
    x = torch.ones(5, 64, device=device)
    Jumps()(9, x)
    assert x.eq(8).all()


def two_rings(device):
    y = torch.zeros(2, 16, 32, device=device)
    TwoRings()(torch.ones(6, 16, 32, device=device), y)
    assert y.eq(12).all()


if __name__ == "__main__":
    two_rings("cuda")
