"""wgmma and tcgen05 against what CuTe and Triton compute. The compiler and the simulator share these definitions, so
only an outside table can show that both are wrong."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import warploom as wl
from warploom import void_p
from warploom.ir.core import walk
from warploom.ir.expr import evaluate
from warploom.isa import descriptors, tcgen05, wgmma
from warploom.isa.mma import operand_a

VENDOR = json.loads((Path(__file__).parents[1] / "data" / "isa" / "nvidia_descriptors.json").read_text())
TYPES = {"f16": wl.float16, "bf16": wl.bfloat16, "e4m3": wl.float8_e4m3fn, "e5m2": wl.float8_e5m2, "s8": wl.int8}


def addresses(bits, rows, element_bytes, k_major):
    """Where the simulator reads each element of an operand, as [row, k]."""
    pieces = descriptors.piece_addresses(bits, rows, element_bytes, k_major)
    lines = (pieces[..., None] + np.arange(0, 16, element_bytes)).reshape(len(pieces), -1)
    return lines if k_major else lines.T


def test_the_simulator_reads_each_element_where_cute_put_it():
    for tile in VENDOR["smem_descriptors"]:
        shape = tile["inst_mn"], tile["elem_bits"] // 8, tile["major"] == "K"
        row, k, offset = np.transpose(tile["samples"])
        for table in filter(None, (tile["sm100"], tile["sm90"])):
            found = np.block([[addresses(int(bits, 16), *shape) for bits in steps] for steps in table])
            assert np.array_equal(found[row, k], tile["base"] + offset), tile["fields"]


def test_descriptors_are_encoded_as_cute_does():
    for tile in VENDOR["smem_descriptors"]:
        bits = descriptors.encode(tile["base"], tile["fields"]["lbo"], tile["fields"]["sbo"], tile["swizzle_bytes"])
        assert bits | tcgen05.VERSION == int(tile["sm100"][0][0], 16)
        assert tile["sm90"] is None or bits == int(tile["sm90"][0][0], 16)


def test_instruction_descriptors_are_cutes():
    entries = [entry for entry in VENDOR["tcgen05_instruction_descriptors"] if entry["a"] in TYPES]
    entries = [entry for entry in entries if entry["d"] in ("f32", "s32") and entry["b"] in TYPES]
    assert len(entries) > 50
    for entry in entries:
        sides = (entry[f"{side}_major"] == "K" for side in "ab")
        shape = tcgen05.Shape(TYPES[entry["a"]], TYPES[entry["b"]], entry["m"], entry["n"], *sides)
        assert shape.encode() == int(entry["value"], 16)
        assert tcgen05.Shape.decode(entry["kind"], int(entry["value"], 16)) == shape


class OneProduct(wl.Script):
    def __init__(self, case):
        self.case = case

    def operand(self, side, rows):
        case, dtype = self.case, TYPES[self.case["dtype"]]
        shape = [rows, case["k"]] if case[side]["major"] == "K" else [case["k"], rows]
        layout = wl.layout.swizzled(dtype, shape, case[side]["swizzle_bytes"])
        tile = self.shared_tensor(dtype=dtype, shape=shape, layout=layout)
        return tile if case[side]["major"] == "K" else tile.transpose()

    def __call__(self, unused: void_p):
        self.attrs.blocks, self.attrs.warps = 1, 4
        m, n = self.case["m"], self.case["n"]
        self.gemm(self.operand("a", m), self.operand("b", n).transpose(), self.accumulator([m, n]))
        self.gemm_wait()


@pytest.mark.parametrize("case", VENDOR["triton_cross_check"], ids=lambda c: "{arch}-{dtype}-{m}x{n}x{k}".format(**c))
def test_the_compiler_describes_the_same_bytes_as_triton(case):
    with wl.simulate(case["arch"].replace("sm", "sm_") + "a") as simulation:
        OneProduct(case)(torch.empty(1))
    kernel = simulation.launched[0].kernel
    products = [s for s in walk(kernel.body) if isinstance(s, tcgen05.Mma | wgmma.Wgmma)]
    bases = {memory.base: memory.start for memory in kernel.shared_memories}
    for side, rows, memory in zip("ab", (case["m"], case["n"]), kernel.shared_memories):
        shape = rows, TYPES[case["dtype"]].nbytes, case[side]["major"] == "K"
        for product, theirs in zip(products, case[side]["desc_per_k_step"], strict=True):
            ours = getattr(product, side).rest + int(evaluate(getattr(product, side).start, bases))
            assert ours >> 46 == int(theirs, 16) >> 46
            expected = addresses(int(theirs, 16), *shape) - case[side]["base"]
            assert np.array_equal(addresses(ours, *shape) - memory.start, expected)
    if "idesc" in case:
        assert {product.shape for product in products} == {int(case["idesc"], 16)}


def test_sums_lie_in_tensor_memory_where_cute_says():
    entries = [entry for entry in VENDOR["tcgen05_accumulator"] if entry["cta_group"] == 1]
    assert {entry["m"] for entry in entries} == {64, 128}
    for entry in entries:
        row, column, _, lane, cell = np.transpose(entry["samples"])
        assert np.array_equal([tcgen05.accumulator_lanes(entry["m"])[row], column], [lane, cell])


@pytest.mark.parametrize("shape", tcgen05.FORMS)
def test_loads_and_stores_move_the_cells_that_cute_says(shape):
    entries = [entry for entry in VENDOR["tcgen05_ld_st"] if entry["shape"] == shape]
    assert entries
    for entry in entries:
        assert np.array_equal(tcgen05.fragment(shape, entry["num"]).table, np.moveaxis(entry["map"], -1, 0))


def test_wgmma_fragments_are_cutes():
    ours = {
        "d_m64n16": wgmma.warp_accumulator(16),
        "a_m64k16_16bit": operand_a(wl.float16),
        "a_m64k32_8bit": operand_a(wl.float8_e4m3fn),
    }
    for entry in VENDOR["wgmma_fragments"]:
        assert np.array_equal((wl.layout.spatial(4, 1) * ours[entry["name"]]).table, np.moveaxis(entry["map"], -1, 0))
