"""Gathers, scatters, searches and trees: the one door to all that depends on the platform.

Two things vary. A buffer's `Layout` decides the shapes of its arrays when it is made, and any
layout is right on any device. A kernel without state has forms with equal results, and
`by_platform` picks one when the program is lowered. Nothing outside this package names
a platform.
"""

from jreplay._kernels.chunks import in_chunks
from jreplay._kernels.cpu import fetch, fetch_windows, in_halves, materialize
from jreplay._kernels.gpu import largest_and_counts, once, store_together
from jreplay._kernels.indexing import (
    NOWHERE,
    count,
    first_true,
    iota,
    only_last,
    put,
    put_all,
    put_before_reading,
    put_distinct,
    running_max,
    running_sum,
    take,
)
from jreplay._kernels.layout import Layout
from jreplay._kernels.order import UPKEEP_SCOPE, Order
from jreplay._kernels.search import find_bin
from jreplay._kernels.shuffle import shuffle_prefix
from jreplay._kernels.tree import LARGEST, SegmentTree, mass_of
from jreplay._kernels.writing import finished, in_place

__all__ = [
    "LARGEST",
    "NOWHERE",
    "UPKEEP_SCOPE",
    "Layout",
    "Order",
    "SegmentTree",
    "count",
    "fetch",
    "fetch_windows",
    "find_bin",
    "finished",
    "first_true",
    "in_chunks",
    "in_halves",
    "in_place",
    "iota",
    "largest_and_counts",
    "mass_of",
    "materialize",
    "once",
    "only_last",
    "put",
    "put_all",
    "put_before_reading",
    "put_distinct",
    "running_max",
    "running_sum",
    "shuffle_prefix",
    "store_together",
    "take",
]
