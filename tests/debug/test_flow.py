"""Following an array through small programs in the syntax of XLA's TPU and GPU compilers.

Every program here was written for its test. None is the output of a compiler.
"""

import pytest

from jreplay._debug import hlo
from jreplay._debug.flow import follow

SCOPE = "rare"
SHAPES = {
    "MAIN": "f32[1024,128]{1,0:T(8,128)}",
    "CHIP": "f32[1024,128]{1,0:T(8,128)S(1)}",
    "HOST": "f32[1024,128]{1,0:T(8,128)S(5)}",
    "TURNED": "f32[1024,128]{0,1:T(8,128)S(1)}",
    "RETILED": "f32[1024,128]{1,0:T(32,128)}",
    "MOST": "f32[768,128]{1,0:T(8,128)S(1)}",
    "REST": "f32[256,128]{1,0:T(8,128)S(1)}",
    "ROW": "f32[1,128]{1,0:T(1,128)}",
    "INDEX": "s32[]{:T(128)}",
    "FLAG": "pred[]{:T(512)}",
    "HANDLE": "u32[]{:S(2)}",
}
CALLED = """
%write (a: MAIN, row: ROW, at: INDEX) -> MAIN {
  %a = MAIN parameter(0)
  %row = ROW parameter(1)
  %at = INDEX parameter(2)
  ROOT %new = MAIN dynamic-update-slice(%a, %row, %at, %at)
}

%retile (a: MAIN) -> RETILED {
  %a = MAIN parameter(0)
  ROOT %new = RETILED copy(%a)
}

%retile_and_write (a: MAIN, row: ROW, at: INDEX) -> MAIN {
  %a = MAIN parameter(0)
  %row = ROW parameter(1)
  %at = INDEX parameter(2)
  %seen = RETILED fusion(%a), kind=kLoop, output_to_operand_aliasing={{}: (0, {})}, calls=%retile
  ROOT %new = MAIN dynamic-update-slice(%seen, %row, %at, %at)
}

%read_and_write (a: MAIN, row: ROW, at: INDEX) -> (ROW, MAIN) {
  %a = MAIN parameter(0)
  %row = ROW parameter(1)
  %at = INDEX parameter(2)
  %turned = TURNED copy(%a)
  %old = ROW dynamic-slice(%turned, %at, %at), dynamic_slice_sizes={1,128}
  %new = MAIN dynamic-update-slice(%a, %row, %at, %at)
  ROOT %both = (ROW, MAIN) tuple(%old, %new)
}

%read_and_pass_on (a: MAIN, at: INDEX) -> (ROW, MAIN) {
  %a = MAIN parameter(0)
  %at = INDEX parameter(1)
  %old = ROW dynamic-slice(%a, %at, %at), dynamic_slice_sizes={1,128}
  %same = MAIN bitcast(%a)
  ROOT %both = (ROW, MAIN) tuple(%old, %same)
}

%square (a: MAIN) -> MAIN {
  %a = MAIN parameter(0)
  ROOT %new = MAIN multiply(%a, %a)
}

%most (a: MAIN) -> MOST {
  %a = MAIN parameter(0)
  ROOT %part = MOST slice(%a), slice={[0:768], [0:128]}
}

%unchanged (a: MAIN) -> MAIN {
  ROOT %a = MAIN parameter(0)
}, execution_thread="other"

%goes_on (carry: (INDEX, MAIN)) -> FLAG {
  %carry = (INDEX, MAIN) parameter(0)
  %at = INDEX get-tuple-element(%carry), index=0
  ROOT %go = FLAG compare(%at, %at), direction=LT
}
"""
# Each of these takes the array from %x to %y.
IN_PLACE = {
    "fused write": "%y = MAIN fusion(%x, %row, %at), kind=kLoop, calls=%write",
    "retiled write": "%y = MAIN fusion(%x, %row, %at), kind=kLoop, calls=%retile_and_write",
    "command buffer": "%y = MAIN call(%x, %row, %at), to_apply=%write",
    "fusion with two results": """
        %both = (ROW, MAIN) fusion(%x, %row, %at), kind=kLoop, calls=%read_and_write
        %y = MAIN get-tuple-element(%both), index=1""",
    "scatter to two arrays": """
        %other = MAIN broadcast(%at), dimensions={}
        %both = (MAIN, MAIN) scatter(%other, %x, %at, %row, %row), index_vector_dim=0
        %y = MAIN get-tuple-element(%both), index=1""",
    "fetched, written and put back": """
        %in = (CHIP, MAIN, HANDLE) copy-start(%x)
        %near = CHIP copy-done(%in)
        %new = CHIP dynamic-update-slice(%near, %row, %at, %at)
        %out = (MAIN, CHIP, HANDLE) copy-start(%new)
        %y = MAIN copy-done(%out)""",
    "fetched for the next call": """
        %y = MAIN dynamic-update-slice(%x, %row, %at, %at)
        %in = (CHIP, MAIN, HANDLE) copy-start(%y), cross_program_prefetch_index=0
        %near = CHIP copy-done(%in)""",
    "fetched in slices": """
        %in.1 = ((MAIN), MOST, HANDLE) async-start(%x), calls=%most
        %in.2 = ((MAIN), REST, HANDLE) slice-start(%x), slice={[768:1024], [0:128]}
        %part.1 = MOST async-done(%in.1)
        %part.2 = REST slice-done(%in.2)
        %near = CHIP custom-call(%part.1, %part.2), custom_call_target="ConcatBitcast"
        %out = (MAIN, CHIP, HANDLE) copy-start(%near)
        %y = MAIN copy-done(%out)""",
    "asynchronous call": """
        %go = ((MAIN, ROW, INDEX), MAIN, HANDLE) async-start(%x, %row, %at), calls=%write
        %on = ((MAIN, ROW, INDEX), MAIN, HANDLE) async-update(%go)
        %y = MAIN async-done(%on)""",
    "asynchronous fusion": """
        %go = ((MAIN, ROW, INDEX), MAIN, HANDLE) fusion-start(%x, %row, %at), calls=%write
        %y = MAIN fusion-done(%go)""",
    "kernel with one result": """
        %y = MAIN custom-call(%row, %x), output_to_operand_aliasing={{}: (1, {})}""",
    "kernel with settings over several lines": """
        %both = (MAIN, MAIN) custom-call(%row, %x), frontend_attributes={kernel_metadata={
"name":"write (one row)"
}}, output_to_operand_aliasing={{1}: (1, {})}
        %y = MAIN get-tuple-element(%both), index=1""",
    "operands with their shapes": """
        %all = (ROW, /*index=1*/MAIN) tuple(ROW %row, /*index=1*/MAIN %x)
        %y = MAIN get-tuple-element((ROW, /*index=0*/MAIN) %all), index=1""",
    "ordered after another operation": """
        %wide = MAIN broadcast(%row), control-predecessors={%x}
        %y = MAIN bitcast(%x), control-predecessors={%wide}""",
    "read whole": """
        %squares = MAIN fusion(%x), kind=kLoop, calls=%square
        %turned = TURNED copy(%squares)
        %y = MAIN bitcast(%x)""",
}
COPIED = {
    "copy": "%y = MAIN copy(%x)",
    "fused copy": "%y = RETILED fusion(%x), kind=kLoop, calls=%retile",
    "copy in a command buffer": "%y = RETILED call(%x), to_apply=%retile",
    "transpose": "%y = f32[128,1024]{1,0:T(8,128)} transpose(%x), dimensions={1,0}",
    "padded reshape": "%y = f32[32768,4]{1,0:T(8,128)} reshape(%x)",
    "plain copy into fast memory": "%y = CHIP copy(%x)",
    "asynchronous copy": """
        %go = (MAIN, MAIN, HANDLE) copy-start(%x)
        %y = MAIN copy-done(%go)""",
    "wrapped copy": """
        %go = ((MAIN), RETILED, HANDLE) async-start(%x), calls=%retile
        %y = RETILED async-done(%go)""",
    "fetched with another layout": """
        %go = (TURNED, MAIN, HANDLE) copy-start(%x)
        %y = TURNED copy-done(%go)""",
    "copied within fast memory": """
        %in = (CHIP, MAIN, HANDLE) copy-start(%x)
        %near = CHIP copy-done(%in)
        %again = (CHIP, CHIP, HANDLE) copy-start(%near)
        %y = CHIP copy-done(%again)""",
    "sent to the host from fast memory": """
        %in = (CHIP, MAIN, HANDLE) copy-start(%x)
        %near = CHIP copy-done(%in)
        %out = (HOST, CHIP, HANDLE) copy-start(%near)
        %y = HOST copy-done(%out)""",
    "another memory space of a GPU": """
        %plain = f32[1024,128]{1,0} bitcast(%x)
        %go = (f32[1024,128]{1,0:S(1)}, f32[1024,128]{1,0}, u32[]) copy-start(%plain)
        %y = f32[1024,128]{1,0:S(1)} copy-done(%go)""",
    "gathered from all devices": """
        %go = (MAIN, f32[2048,128]{1,0:T(8,128)}) all-gather-start(%x), dimensions={0}
        %y = f32[2048,128]{1,0:T(8,128)} all-gather-done(%go)""",
    "passed through a fusion": """
        %both = (ROW, MAIN) fusion(%x, %at), kind=kLoop, calls=%read_and_pass_on
        %y = MAIN get-tuple-element(%both), index=1""",
    "written into another array": """
        %other = MAIN broadcast(%at), dimensions={}
        %y = MAIN dynamic-update-slice(%other, %x, %at, %at)""",
    "squared": "%y = MAIN fusion(%x), kind=kLoop, calls=%square",
    "squared and then written": """
        %squares = MAIN multiply(%x, %x)
        %y = MAIN fusion(%squares, %row, %at), kind=kLoop, calls=%write""",
    "sorted": """
        %other = MAIN iota(), iota_dimension=0
        %both = (MAIN, MAIN) sort(%other, %x), dimensions={0}
        %y = MAIN get-tuple-element(%both), index=1""",
    "permuted": """
        %order = s32[1024,1]{1,0} iota(), iota_dimension=0
        %y = MAIN gather(%x, %order), offset_dims={1}, slice_sizes={1,128}""",
    "kernel with a new result": """
        %both = (MAIN, u8[64]{0}) custom-call(%x), custom_call_target="sorter"
        %y = MAIN get-tuple-element(%both), index=0""",
}


def program(lines, called="", results="%y, %row"):
    text = f"""HloModule written_for_a_test, input_output_alias={{ {{0}}: (0, {{}}, may-alias) }}
{CALLED}{called}
ENTRY %main (x: MAIN, row: ROW, at: INDEX) -> (MAIN, ROW) {{
  %x = MAIN parameter(0)
  %row = ROW parameter(1)
  %at = INDEX parameter(2)
  {lines}
  ROOT %results = (MAIN, ROW) tuple({results})
}}"""
    for name, shape in SHAPES.items():
        text = text.replace(name, shape)
    return text


def looped(lines, op_name="jit(step)/while"):
    """The loop has no trip count, as on a TPU, and carries no other array."""
    body = f"""
%body (carry: (INDEX, MAIN)) -> (INDEX, MAIN) {{
  %carry = (INDEX, MAIN) parameter(0)
  %at = INDEX get-tuple-element(%carry), index=0
  %x = MAIN get-tuple-element(%carry), index=1
  %row = ROW broadcast(%at), dimensions={{}}
  {lines}
  ROOT %next = (INDEX, MAIN) tuple(%at, %y)
}}"""
    metadata = f'metadata={{op_type="while" op_name="{op_name}" source_line=1}}'
    loop = f"""
        %start = (INDEX, MAIN) tuple(%at, %x)
        %end = (INDEX, MAIN) while(%start), condition=%goes_on, body=%body, {metadata}
        %y = MAIN get-tuple-element(%end), index=1"""
    return loop, body


def flow_of(text):
    return follow(text, [0, 1, 2], {0: 1024 * 128}, SCOPE)


def sites(text):
    """Returns `(in_loop, in_upkeep)` for each copy."""
    return {copy.site for copy in flow_of(text).copies}


def then_copied(lines):
    return lines.replace("%y", "%before") + '\n  %y = MAIN copy(%before), metadata={op_name="rare"}'


@pytest.mark.parametrize("name", IN_PLACE)
def test_work_in_place_passes_and_the_array_is_followed_beyond_it(name):
    lines = IN_PLACE[name]
    assert flow_of(program(lines)) == (set(), {0}, {0})
    assert flow_of(program(*looped(lines))) == (set(), {0}, {0})
    assert sites(program(then_copied(lines))) == {(False, False)}


@pytest.mark.parametrize("name", COPIED)
def test_a_copy_is_found_and_is_upkeep_only_in_the_scope(name):
    lines = COPIED[name]
    assert sites(program(lines)) == {(False, False)}
    assert sites(program(*looped(lines))) == {(True, False)}
    assert sites(program(*looped(lines, "jit(step)/rare/while"))) == {(True, True)}


@pytest.mark.parametrize(
    ("op_name", "is_upkeep"),
    [("rare/while", True), ("jit(f)/vmap(rare)/while", True), ("jit(rarely)/while", False)],
)
def test_the_scope_is_a_whole_part_of_the_name(op_name, is_upkeep):
    assert sites(program(*looped(COPIED["copy"], op_name))) == {(True, is_upkeep)}


@pytest.mark.parametrize("name", ["copy", "sorted"])
def test_a_copy_beside_an_upkeep_counts_even_with_its_name(name):
    loop, body = looped(COPIED[name], "rare/while")
    assert sites(program(then_copied(loop), body)) == {(True, True), (False, False)}


@pytest.mark.parametrize(
    ("branches", "op_name", "is_upkeep"),
    [
        ("branch_computations={%unchanged, %square}", "rare/cond", True),
        ("branch_computations={%unchanged, %square}", "cond", False),
        ("branch_computations={%retile, %unchanged}", "rare/cond", False),
        ("true_computation=%retile, false_computation=%unchanged", "rare/cond", True),
        ("true_computation=%unchanged, false_computation=%retile", "rare/cond", False),
    ],
)
def test_only_the_true_branch_of_an_upkeep_is_rare(branches, op_name, is_upkeep):
    line = f'%y = MAIN conditional(%at, %x, %x), {branches}, metadata={{op_name="{op_name}"}}'
    assert sites(program(line)) == {(False, is_upkeep)}


def test_a_fetch_that_is_put_back_beside_the_original_is_a_copy():
    text = program(IN_PLACE["fetched, written and put back"], results="%y, %x")
    assert sites(text) == {(False, False)}


def test_a_result_computed_from_the_array_is_not_the_array():
    lines = "%y = MAIN multiply(%x, %x)"
    assert flow_of(program(lines, results="%x, %y")) == (set(), {0}, {0})
    assert flow_of(program(lines, results="%row, %y")).returned == set()


def test_the_shapes_in_nested_tuples_are_told_apart():
    line = "%y = ((ROW, ()), /*index=1*/CHIP, (FLAG, HOST)) custom-call()"
    results = hlo.parse(program(line)).computations["main"].instructions["y"].results
    assert {path: (s.elements, s.on_chip, s.on_host) for path, s in results.items()} == {
        (0, 0): (128, False, False),
        (1,): (1024 * 128, True, False),
        (2, 0): (1, False, False),
        (2, 1): (1024 * 128, False, True),
    }


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("", "no HLO text"),
        ("module @main {}", "no HLO text"),
        ("ENTRY %main () -> () {\n  ?\n}", "no result"),
        ("ENTRY %main () -> () {\n  ROOT %none = () tuple()\n}", "not the function's arguments"),
        (program("%y := a syntax of the future"), "uses y"),
        (program("%y = ((MAIN), MAIN, HANDLE) async-start(%x), calls=%write"), "after it starts"),
    ],
    ids=["empty", "not HLO", "no root", "no parameters", "unknown line", "late operands"],
)
def test_a_program_that_cannot_be_read_does_not_pass(text, reason):
    with pytest.raises(NotImplementedError, match=f"cannot be checked.*{reason}"):
        flow_of(text)
