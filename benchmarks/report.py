"""Tables and the plot."""

import importlib.metadata
import os
import platform

import jax
from matplotlib.figure import Figure


def setting():
    """What the figures were measured on."""
    facts = {"device": jax.devices()[0].device_kind, "cores": os.cpu_count()}
    facts |= {"machine": platform.machine(), "python": platform.python_version()}
    for package in ("jax", "flashbax", "cpprb"):
        try:
            facts[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            facts[package] = "not installed, so skipped"
    return facts


def table(rows):
    """Returns dicts with equal keys as a Markdown table."""
    lines = [list(rows[0]), *([str(value) for value in row.values()] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def plot_scaling(results, path):
    """Draws the cycle against the capacity, with one panel for each set of results."""
    figure = Figure(figsize=(4.5 * len(results), 3.4), layout="constrained")
    panels = figure.subplots(1, len(results), sharey=True, squeeze=False)[0]
    for axes, result in zip(panels, results, strict=True):
        rows, facts = result["scaling"], result["setting"]
        for name, style in (("jreplay", "C0o-"), ("flashbax", "C1s-"), ("floor", "k:")):
            if f"{name} µs" in rows[0]:
                times = [row[f"{name} µs"] for row in rows]
                axes.plot([row["capacity"] for row in rows], times, style, label=name)
        axes.set_xscale("log", base=2)
        axes.set(xlabel="capacity", title=f"JAX {facts['jax']}, {facts['device']}")
    panels[0].set(ylabel="µs a cycle, batch 256", ylim=(0, None))
    panels[0].legend()
    figure.savefig(path, dpi=90)
