"""What a compiled loop would cost on an accelerator, read from the program. Nothing is timed."""

import collections
import dataclasses
import math
import re

import jax
import numpy as np

from benchmarks import devices
from benchmarks.timing import random_inputs, scanned, stacked
from jreplay._debug import hlo
from jreplay._kernels import platforms

_TURNS = 3
# These only name memory, or wait for what another instruction started.
_NO_LAUNCH = re.compile(
    r"parameter|constant|tuple|get-tuple-element|bitcast|opt-barrier|after-all|.*-done"
)


@dataclasses.dataclass(frozen=True)
class Cost:
    """A TPU runs a whole program from one launch, so it has only the bytes."""

    launches: int | None
    """The kernels and copies of one turn. A loop of unknown length counts as one turn of it."""
    waits: int | None
    """The branches and loops of one turn whose condition the host must fetch from the device."""
    temporary_bytes: int
    state_bytes: int

    def row(self):
        counts = {"launches": self.launches, "waits for the host": self.waits}
        return {name: count for name, count in counts.items() if count is not None} | {
            "temporaries MB": round(self.temporary_bytes / 1e6, 2),
            "state MB": round(self.state_bytes / 1e6),
        }


def cycle_program(platform, contender, case):
    """Returns a jitted scan of a contender's cycles, and its arguments on the absent device."""
    cycles = []

    def start():
        state, cycle = contender(case)
        cycles.append(cycle)
        return stacked(state, case), random_inputs(case, np.random.default_rng(0), _TURNS)

    args = devices.placed(jax.eval_shape(start), platform)
    return devices.jit_for(platform, scanned(cycles[0], case)), args


def cost_of_cycle(platform, contender, case):
    # Without the device, `init` would choose the layout of this machine's CPU.
    with platforms.forced(platform):
        return cost_of(platform, *cycle_program(platform, contender, case))


def cost_of_training(platform, start, train):
    with platforms.forced(platform):
        args = devices.placed((jax.eval_shape(start), np.arange(_TURNS, dtype=np.int32)), platform)
        return cost_of(platform, devices.jit_for(platform, train), args)


def cost_of(platform, jitted, args):
    """The function must be one loop, with its state as the first argument."""
    compiled = jitted.lower(*args).compile()
    counts = count_one_turn(compiled.as_text()) if platform == "gpu" else {}
    return Cost(
        launches=counts.get("launches"),
        waits=counts.get("waits"),
        temporary_bytes=compiled.memory_analysis().temp_size_in_bytes,
        state_bytes=sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(args[0])),
    )


def count_one_turn(text):
    """Returns the launches and waits in the body of a GPU program's one outermost loop."""
    program = hlo.parse(text)
    return {"launches": 0, "waits": 0} | _count(program, _loop_body(program))


def count_rewritten(text, least):
    """Returns how many arrays of at least so many elements the kernels of one turn write whole."""
    program = hlo.parse(text)

    def writes_whole(step):
        bodies = [program.computations[name].instructions for name in step.called("calls")]
        is_scatter = any(inner.opcode == "scatter" for body in bodies for inner in body.values())
        return not is_scatter and not _NO_LAUNCH.fullmatch(step.opcode)

    steps = filter(writes_whole, program.computations[_loop_body(program)].instructions.values())
    return sum(shape.elements >= least for step in steps for shape in step.results.values())


def _loop_body(program):
    steps = program.computations[program.entry].instructions.values()
    (loop,) = (step for step in steps if step.opcode == "while")
    return loop.called("body")[0]


def _count(program, name):
    total = collections.Counter()
    for step in program.computations[name].instructions.values():
        if step.opcode == "while":
            known = re.search(r'"known_trip_count":\{"n":"(\d+)"', step.attributes)
            for _ in range(int(known[1]) if known else 1):
                total += _count(program, *step.called("body"))
            if not known:
                total += _count(program, *step.called("condition")) + collections.Counter(waits=1)
        elif step.opcode == "conditional":
            names = step.called("true_computation", "false_computation", "branch_computations")
            total += max((_count(program, branch) for branch in names), key=lambda c: c["launches"])
            total["waits"] += 1
        elif step.opcode == "call":
            total += _count(program, *step.called("to_apply"))
        elif not _NO_LAUNCH.fullmatch(step.opcode):
            total["launches"] += 1
    return total
