"""Building blocks for kernels, written in the kernel language."""

from warploom.pipeline.epilogue import Epilogue
from warploom.pipeline.loop import Load, PageTable, pipelined
from warploom.pipeline.outbox import DeferredOutbox, Outbox
from warploom.pipeline.ring import Cursor, Ring
from warploom.pipeline.schedule import Job, Persistent, Tiles, banded_tile, chiplet_order
from warploom.pipeline.split_k import sum_over_cluster
from warploom.pipeline.stream_k import StreamK

__all__ = [
    "Cursor",
    "DeferredOutbox",
    "Epilogue",
    "Job",
    "Load",
    "Outbox",
    "PageTable",
    "Persistent",
    "Ring",
    "StreamK",
    "Tiles",
    "banded_tile",
    "chiplet_order",
    "pipelined",
    "sum_over_cluster",
]
