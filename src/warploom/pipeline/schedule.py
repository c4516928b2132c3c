"""The order in which blocks take tiles."""

from __future__ import annotations

from typing import Any


def banded_tile(index: Any, rows: Any, columns: Any, band: int) -> tuple[Any, Any]:
    """The row and column of tile `index`. Tiles go in bands `band` rows high, to and fro along the columns, so that
    those running at the same time share operands in L2."""
    per_band = max(band * columns, 1)
    number, within = index // per_band, index % per_band
    height = max(min(band, rows - number * band), 1)
    column = within // height
    return number * band + within % height, column if number % 2 == 0 else columns - 1 - column


def chiplet_order(block: Any, blocks: Any, chiplets: int) -> Any:
    """Renumbers blocks so that neighbours share an L2: the hardware deals them to its chiplets in turn."""
    chiplet = block % chiplets
    return chiplet * (blocks // chiplets) + min(chiplet, blocks % chiplets) + block // chiplets
