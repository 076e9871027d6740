"""Gathers, scatters, searches and trees: the one door to all that depends on the platform.

Two things vary. A buffer's `Layout` decides the shapes of its arrays when it is made, and any
layout is right on any device. A kernel without state has forms with equal results, and
`by_platform` picks one when the program is lowered. Nothing outside this package names
a platform or steers a compiler: what it exports is named for what it computes.
"""

# ruff: noqa: F401
from jreplay._kernels.changes import Changes, apply_at
from jreplay._kernels.cpu import fetch, fetch_windows
from jreplay._kernels.cursor import Cursor
from jreplay._kernels.gpu import both, largest_and_counts
from jreplay._kernels.indexing import (
    NOWHERE,
    ceil_div,
    count,
    first_true,
    index_where,
    iota,
    is_last,
    put,
    put_all,
    put_distinct,
    put_largest,
    put_scalars,
    running_max,
    running_sum,
    take,
    wrap,
)
from jreplay._kernels.layout import Layout
from jreplay._kernels.order import UPKEEP_SCOPE, Order
from jreplay._kernels.search import count_while, find_bin, longest_run
from jreplay._kernels.shuffle import shuffle_prefix
from jreplay._kernels.tournament import Tournament
from jreplay._kernels.tree import LARGEST, SegmentTree, largest_mass, mass_of, set_leaves
from jreplay._kernels.writing import finished, in_place, put_counters
