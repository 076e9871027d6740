"""Follows arrays through the text of a compiled program, to see where they are copied.

Shapes alone cannot tell a buffer from a network's activations, so this follows the data: from a
parameter through tuples, loops, branches and writes, to any operation that moves all of it.
"""

import math
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"\s*(ROOT )?%(\S+) = (.+?) ([a-z][\w-]*)\((.*?)\)(?:, (\w+=.*))?")
_ALIAS = re.compile(r"\((\d+), \{\}, (?:may|must)-alias\)")
_NAME = re.compile(r"%([\w.-]+)")

_SAME_MEMORY = {"bitcast", "opt-barrier", "add-dependency"}
_WRITES = {"scatter", "dynamic-update-slice"}
_MOVES = {
    *("copy", "copy-done", "copy-start", "select", "convert", "bitcast-convert", "reshape"),
    *("transpose", "broadcast", "slice", "dynamic-slice", "gather", "concatenate", "pad"),
    *("all-gather", "all-to-all", "collective-permute"),
}


class _Instruction(NamedTuple):
    name: str
    shape: str
    opcode: str
    inside_brackets: str
    attributes: str

    @property
    def elements(self) -> int:
        """Those of the largest array in the result; for a gather, of each piece that it takes."""
        shapes = re.findall(r"\[([\d,]*)\]", self.shape)
        if self.opcode == "gather":
            shapes = re.findall(r"slice_sizes=\{([\d,]*)\}", self.attributes)
        return max((math.prod(map(int, re.findall(r"\d+", s))) for s in shapes), default=0)

    def called(self, *keys: str) -> list[str]:
        lists = re.findall(rf"\b(?:{'|'.join(keys)})=(%[\w.-]+|\{{[^}}]*\}})", self.attributes)
        return _NAME.findall(" ".join(lists))


class _Computation(NamedTuple):
    instructions: list[_Instruction]
    root: str


class _Held(NamedTuple):
    """A followed array within a value, at this path of its nested tuples."""

    array: int
    path: tuple[int, ...] = ()
    moved: bool = False
    """Inside a fusion: it is a copy if the fusion writes it out."""


_Value = frozenset[_Held]


class Loop(NamedTuple):
    """A loop of the program, and the followed arrays that it carries."""

    carries: frozenset[int]
    counted: bool
    """Whether the number of turns is known when compiling."""


class Copy(NamedTuple):
    """A place where a followed array is copied, and the loops around it, outermost first."""

    array: int
    loops: tuple[Loop, ...]


class Flow(NamedTuple):
    """What becomes of the followed arrays."""

    copies: set[Copy]
    returned: set[int]
    reused: set[int]
    """The arguments whose memory holds a result."""


def follow(text: str, arguments: list[int], elements: Mapping[int, int]) -> Flow:
    """Follows the arrays in `elements`, which says how many elements make a copy of each.

    `arguments` gives a number to each of the program's last parameters. Any earlier ones are
    JAX's own: tokens and constants.
    """
    computations, entry = _parse(text)
    own = sum(i.opcode == "parameter" for i in computations[entry].instructions) - len(arguments)
    if own < 0:
        raise _unreadable("its parameters are not the function's arguments")
    parameters = [-1] * own + arguments
    values = [frozenset([_Held(array)] if array in elements else []) for array in parameters]
    walk = _Walk(computations, elements)
    result = walk.run(entry, values, (), fused=False)
    reused = {parameters[int(number)] for number in _ALIAS.findall(text)}
    return Flow(walk.copies, {held.array for held in result}, reused)


def _unreadable(reason: str) -> NotImplementedError:
    return NotImplementedError(f"This backend's compiled program cannot be checked: {reason}.")


def _parse(text: str) -> tuple[dict[str, _Computation], str]:
    computations, entry = {}, None
    for is_entry, name, body in _COMPUTATION.findall(text):
        # A kernel's settings can run over several lines, which hold no instruction.
        matches = [m for m in map(_INSTRUCTION.fullmatch, body.splitlines()) if m]
        roots = [m[2] for m in matches if m[1]]
        if not roots:
            raise _unreadable(f"{name} has no result")
        instructions = [_Instruction(*m.groups("")[1:]) for m in matches]
        computations[name] = _Computation(instructions, roots[0])
        entry = name if is_entry else entry
    if entry is None:
        raise _unreadable("it gives no HLO text")
    return computations, entry


def _union(values: Iterable[_Value]) -> _Value:
    return frozenset().union(*values)


class _Walk:
    """Runs a program on the sets of followed arrays that each value holds."""

    def __init__(
        self, computations: Mapping[str, _Computation], elements: Mapping[int, int]
    ) -> None:
        self.computations, self.elements = computations, elements
        self.copies: set[Copy] = set()

    def run(self, name: str, args: list[_Value], loops: tuple[Loop, ...], fused: bool) -> _Value:
        if not any(args):
            return frozenset()
        values: dict[str, _Value] = {}
        for step in self.computations[name].instructions:
            if step.opcode == "parameter":
                value = args[int(step.inside_brackets)]
            else:
                operands = [values.get(n, frozenset()) for n in _NAME.findall(step.inside_brackets)]
                value = self._apply(step, operands, loops, fused) if any(operands) else frozenset()
            if not fused:
                self.copies |= {Copy(held.array, loops) for held in value if held.moved}
                value = frozenset(held._replace(moved=False) for held in value)
            values[step.name] = value
        return values[self.computations[name].root]

    def _apply(
        self, step: _Instruction, operands: list[_Value], loops: tuple[Loop, ...], fused: bool
    ) -> _Value:
        match step.opcode:
            case "tuple":
                pairs = ((i, held) for i, value in enumerate(operands) for held in value)
                return frozenset(held._replace(path=(i, *held.path)) for i, held in pairs)
            case "get-tuple-element":
                wanted = int(re.findall(r"\bindex=(\d+)", step.attributes)[0])
                chosen = (held for held in operands[0] if held.path[:1] == (wanted,))
                return frozenset(held._replace(path=held.path[1:]) for held in chosen)
            case "fusion" | "call":
                (name,) = step.called("calls", "to_apply")
                return self.run(name, operands, loops, fused or step.opcode == "fusion")
            case "conditional":
                names = step.called("true_computation", "false_computation", "branch_computations")
                branches = zip(names, operands[1:], strict=True)
                return _union(self.run(name, [value], loops, fused) for name, value in branches)
            case "while":
                return self._loop(step, operands[0], loops)
            case opcode if opcode in _SAME_MEMORY:
                return operands[0]
            case opcode if opcode in _WRITES:
                return operands[0] | self._moved(step, operands[1:])
            case opcode if opcode in _MOVES:
                return self._moved(step, operands)
        return frozenset()  # Anything else reads the array, and makes something new.

    def _moved(self, step: _Instruction, operands: list[_Value]) -> _Value:
        arrays = {held.array for held in _union(operands)}
        whole = (array for array in arrays if 2 * step.elements > self.elements[array])
        return frozenset(_Held(array, moved=True) for array in whole)

    def _loop(self, step: _Instruction, carry: _Value, loops: tuple[Loop, ...]) -> _Value:
        counted = "known_trip_count" in step.attributes
        loops = (*loops, Loop(frozenset(held.array for held in carry), counted))
        (body,), (condition,) = step.called("body"), step.called("condition")
        while new := self.run(body, [carry], loops, fused=False) - carry:
            carry |= new
        self.run(condition, [carry], loops, fused=False)
        return carry
