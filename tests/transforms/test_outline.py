import re
from pathlib import Path

import numpy as np
import pytest
from filechecked import same_results, transformed
from launching import expand, main, names

from terrace.dialects import func, gpu, memref
from terrace.errors import InputError, UnsupportedError
from terrace.ir.symbols import SymbolTable
from terrace.ir.syntax import parse_text
from terrace.transforms.outline import outline_kernels, outline_launch
from terrace.transforms.sink import sink

OUT = "memref<8xindex>"
SIMPLE = main(
    f"%out: {OUT}, %a: index, %b: index, %unused: f32",
    f"""LAUNCH(%c2; %c4) {{
          %s = arith.addi %a, %b : index
          memref.store %s, %out[%tx] : {OUT}
          gpu.terminator
        }}""",
)


def outlined(text, *arguments, **context):
    passes = sink, outline_kernels
    module = transformed(text, *passes, **context)
    assert not module.find(gpu.Launch)
    if arguments:
        same_results(text, module, *arguments)
    return module


def zeros():
    return np.zeros(8, np.int64)


def contents(module):
    return {m.sym_name: list(SymbolTable(m).symbols) for m in module.find(gpu.Module)}


def test_the_function_gives_a_detached_kernel_and_changes_nothing():
    module = parse_text(SIMPLE)
    before = str(module)
    out, _, b, unused = module.find(func.Func)[0].body.entry.arguments
    kernel, arguments = outline_launch(module.find(gpu.Launch)[0], "mine", [unused, out, b])
    assert names(arguments) == ["unused", "out", "b", "a"]
    assert kernel.function_type.inputs == tuple(value.type for value in arguments)
    assert (kernel.sym_name, kernel.block, kernel.captures()) == ("mine", None, [])
    assert "gpu.kernel" in kernel.attributes
    assert str(module) == before


def test_a_value_of_the_body_cannot_be_an_argument():
    [launch] = parse_text(SIMPLE).find(gpu.Launch)
    with pytest.raises(InputError, match="defines %s itself"):
        outline_launch(launch, "k", launch.body.entry.first.values)


def test_ids_and_sizes_become_index_ops():
    type = "memref<12x2x3x1x1x2x4xindex>"
    ids = [f"%{kind}{axis}" for kind in "btgs" for axis in "xyz"]
    stores = "\n".join(
        f"%i{i} = arith.constant {i} : index\n"
        f"memref.store {value}, %out[%i{i}, %bx, %by, %bz, %tx, %ty, %tz] : {type}"
        for i, value in enumerate(ids)
    )
    text = main(
        f"%out: {type}",
        f"LAUNCH(%c2, %c3; %c1, %c2, %c4) {{ {stores}\n gpu.terminator }}",
    )
    [kernel] = outlined(text, np.zeros((12, 2, 3, 1, 1, 2, 4), np.int64)).find(gpu.Func)
    assert len(kernel.find(gpu.Coordinate)) == 12
    assert (kernel.known_grid_size, kernel.known_block_size) == ((2, 3, 1), (1, 2, 4))


@pytest.mark.parametrize("size", ["%n", "%c0", "%huge"])
def test_a_size_is_known_only_if_it_is_a_positive_32_bit_constant(size):
    body = f"%huge = arith.constant 4294967296 : index\n LAUNCH({size};) {{ gpu.terminator }}"
    [kernel] = outlined(main("%n: index", body)).find(gpu.Func)
    assert (kernel.known_grid_size, kernel.known_block_size) == (None, (1, 1, 1))


def test_blocks_may_come_in_any_order():
    text = main(
        f"%out: {OUT}, %a: index",
        f"""LAUNCH(; %c8) {{
              %odd = arith.cmpi ult, %tx, %c3 : index
              cf.cond_br %odd, ^define, ^skip
            ^use:
              memref.store %v, %out[%tx] : {OUT}
              gpu.terminator
            ^skip:
              gpu.terminator
            ^define:
              %v = arith.addi %a, %tx : index
              cf.br ^use
            }}""",
    )
    assert len(outlined(text, zeros(), 5).find(gpu.Return)) == 2


def test_attributions_belong_to_the_kernel():
    text = main(
        f"%out: {OUT}",
        f"""LAUNCH workgroup(%w : memref<8xindex, 3>) private(%p : memref<8xindex, 5>) {{
              memref.store %c8, %w[%c0] : memref<8xindex, 3>
              %x = memref.load %w[%c0] : memref<8xindex, 3>
              memref.store %x, %p[%c1] : memref<8xindex, 5>
              %y = memref.load %p[%c1] : memref<8xindex, 5>
              memref.store %y, %out[%c2] : {OUT}
              gpu.terminator
            }}""",
    )
    [kernel] = outlined(text, zeros()).find(gpu.Func)
    assert names(kernel.body.entry.arguments) == ["out", "w", "p"]
    assert (len(kernel.function_type.inputs), kernel.workgroup_attributions) == (1, 1)


def test_clusters_dynamic_shared_memory_and_tokens_carry_over():
    text = main(
        "%bytes: i32",
        """%before = gpu.wait async
           %after = gpu.launch async [%before]
               clusters(%cx, %cy, %cz) in (%kx = %c2, %ky = %c3, %kz = %c4)
               blocks(%bx, %by, %bz) in (%gx = %c8, %gy = %c3, %gz = %c4)
               threads(%tx, %ty, %tz) in (%sx = %c1, %sy = %c1, %sz = %c1)
               dynamic_shared_memory_size %bytes {
             %s = arith.addi %cy, %kz : index
             gpu.terminator
           }
           gpu.wait [%after]""",
    )
    module = outlined(text)
    [call] = module.find(gpu.LaunchFunc)
    assert names([call.cluster_x, call.cluster_y, call.cluster_z]) == ["c2", "c3", "c4"]
    assert names([*call.async_dependencies, call.dynamic_shared_memory_size]) == ["before", "bytes"]
    assert call.async_token.users[0].name == "gpu.wait"
    asked = [(op.name, op.dimension) for op in module.find(gpu.Coordinate)]
    assert asked == [("gpu.cluster_id", "y"), ("gpu.cluster_dim", "z")]


def facts(host, *buffers, arguments=""):
    """Whether each buffer is marked noalias, and its alignment."""
    uses = "\n".join(f"memref.store %f, {name}[%c0] : memref<4xf32>" for name in buffers)
    text = main(f"%f: f32{arguments}", f"{host}\n LAUNCH {{ {uses}\n gpu.terminator }}")
    [kernel] = outlined(text).find(gpu.Func)
    return [
        (
            kernel.argument_attribute(index, "llvm.noalias") is not None,
            getattr(kernel.argument_attribute(index, "llvm.align"), "value", None),
        )
        for index in range(1, len(buffers) + 1)
    ]


def test_allocations_are_distinct_and_keep_their_alignment():
    host = "%p = memref.alloc() {alignment = 128} : memref<4xf32>"
    assert facts(host, "%p", "%x", arguments=", %x: memref<4xf32>") == [(True, 128), (True, None)]


def test_arguments_may_alias_unless_they_say_otherwise():
    arguments = ", %x: memref<4xf32>, %y: memref<4xf32>, %z: memref<4xf32> "
    arguments += "{llvm.noalias, llvm.align = 32}"
    expected = [(False, None), (False, None), (True, 32)]
    assert facts("", "%x", "%y", "%z", arguments=arguments) == expected


@pytest.mark.parametrize(("shift", "second"), [(16, (True, 16)), (8, (False, 8))])
def test_views_of_an_arena_are_distinct_only_if_their_bytes_are(shift, second):
    host = f"""%arena = memref.alloc() {{alignment = 64}} : memref<256xi8>
               %c64 = arith.constant 64 : index
               %shift = arith.constant {shift} : index
               %part = memref.view %arena[%c64][] : memref<256xi8> to memref<64xi8>
               %p = memref.view %arena[%c64][] : memref<256xi8> to memref<4xf32>
               %q = memref.view %part[%shift][] : memref<64xi8> to memref<4xf32>"""
    assert facts(host, "%p", "%q") == [(second[0], 64), second]


def test_a_buffer_that_may_be_another_is_not_distinct():
    host = """%p = memref.alloc() : memref<4xf32>
              %q = arith.select %c, %p, %x : memref<4xf32>"""
    assert facts(host, "%p", "%q", arguments=", %x: memref<4xf32>, %c: i1") == [(False, None)] * 2


NESTED = main("", "LAUNCH {\n LAUNCH2 { gpu.terminator }\n gpu.terminator }")


def lines_of(error):
    return [error.location.line, *(note.location.line for note in error.notes)]


@pytest.mark.parametrize("which", [0, 1])
def test_a_launch_in_a_launch_is_an_error_that_names_both(which):
    outer, inner = launches = parse_text(NESTED).find(gpu.Launch)
    with pytest.raises(UnsupportedError, match="inside another launch") as caught:
        outline_launch(launches[which], "k")
    assert lines_of(caught.value) == [inner.location.line, outer.location.line]


def test_the_pass_outlines_nested_launches_as_upstream_does_unless_they_are_to_run():
    calls = outlined(NESTED).find(gpu.LaunchFunc)
    assert [call.kernel[0] for call in calls] == ["main_kernel_0", "main_kernel"]
    with pytest.raises(UnsupportedError, match="inside another launch"):
        outlined(NESTED, entry="main")


def test_a_launch_in_a_called_function_is_an_error_too():
    callee = "func.func private @f(%c1: index) { LAUNCH { gpu.terminator }\n return }"
    text = main("", "LAUNCH { func.call @f(%c1) : (index) -> ()\n gpu.terminator }", callee)
    with pytest.raises(UnsupportedError, match="inside another launch") as caught:
        outlined(text)
    assert len(set(lines_of(caught.value))) == 2


def test_modules_follow_their_function_and_have_upstreams_names():
    body = "(%c1: index) { LAUNCH { gpu.terminator } LAUNCH { gpu.terminator } return }"
    module = outlined(expand(f"func.func @f{body}\n func.func @g{body}"))
    order = ["f", "f_kernel", "f_kernel_0", "g", "g_kernel", "g_kernel_1"]
    assert list(SymbolTable(module).symbols) == order
    assert module.find(gpu.LaunchFunc)[3].kernel == ("g_kernel_1", "g_kernel")
    assert "gpu.container_module" in module.attributes


def test_a_module_without_launches_is_not_marked():
    assert "gpu.container_module" not in outlined(main("", "")).attributes


TABLE = """
memref.global "private" constant @table : memref<8xindex> = dense<[3, 1, 4, 1, 5, 9, 2, 6]>
memref.global "private" constant @unused : memref<1xindex> = dense<0>
func.func private @main_kernel(%i: index) -> index {
  %t = memref.get_global @table : memref<8xindex>
  %v = memref.load %t[%i] : memref<8xindex>
  return %v : index
}
func.func private @lookup(%i: index) -> index {
  %v = call @main_kernel(%i) : (index) -> index
  return %v : index
}"""
LOOK_UP = f"""{{
  %v = func.call @lookup(%tx) : (index) -> index
  memref.store %v, %out[%tx] : {OUT}
  gpu.terminator
}}"""


def test_functions_and_constants_are_copied_in_transitively_whatever_their_names():
    module = outlined(main(f"%out: {OUT}", f"LAUNCH(; %c8) {LOOK_UP}", TABLE), zeros())
    assert contents(module) == {
        "main_kernel_0": ["main_kernel_0", "lookup", "main_kernel", "table"]
    }
    assert {"table", "lookup"} <= SymbolTable(module).symbols.keys()


def test_a_launch_may_name_its_module_and_its_kernel():
    existing = """gpu.module @mine {
                    memref.global "private" constant @table : memref<8xindex> = dense<0>
                  }"""
    launch = f"LAUNCH(; %c8) module(@mine) function(@k) {LOOK_UP}\n"
    module = outlined(main(f"%out: {OUT}", launch * 2, TABLE + existing), zeros())
    assert contents(module) == {"mine": ["table", "k", "lookup", "main_kernel", "table_0", "k_0"]}


STATE = """
memref.global "private" @state : memref<8xindex> = dense<1>
func.func private @double(%i: index, %times: index) {
  %zero = arith.constant 0 : index
  %one = arith.constant 1 : index
  %more = arith.cmpi ne, %times, %zero : index
  scf.if %more {
    %s = memref.get_global @state : memref<8xindex>
    %v = memref.load %s[%i] : memref<8xindex>
    %w = arith.addi %v, %v : index
    memref.store %w, %s[%i] : memref<8xindex>
    %left = arith.subi %times, %one : index
    func.call @double(%i, %left) : (index, index) -> ()
  }
  return
}"""


def test_a_mutable_global_stays_one_object_also_through_recursive_calls():
    text = main(
        f"%out: {OUT}",
        f"""LAUNCH(; %c8) {{
              func.call @double(%tx, %tx) : (index, index) -> ()
              gpu.terminator
            }}
            call @double(%c1, %c3) : (index, index) -> ()
            LAUNCH {{
              %s = memref.get_global @state : {OUT}
              memref.copy %s, %out : {OUT} to {OUT}
              gpu.terminator
            }}""",
        STATE,
    )
    assert len(outlined(text, zeros()).find(memref.Global)) == 1


def test_a_mutable_global_behind_a_function_value_is_refused():
    body = "LAUNCH { %f = func.constant @double : (index, index) -> ()\n gpu.terminator }"
    with pytest.raises(UnsupportedError, match="mutable global @state"):
        outlined(main("", body, STATE))


def test_each_kernel_has_a_remark_with_its_source_ops_and_arguments():
    remarks = []
    outlined(SIMPLE, remarks=remarks)
    [kernel] = [remark for remark in remarks if remark.kind == "kernel"]
    assert kernel.data["ops"][:3] == ["gpu.launch", "arith.addi", "memref.store"]
    assert [each["value"] for each in kernel.data["arguments"]] == ["%a", "%b", "%out"]
    assert kernel.data["grid"] == [2, 1, 1]
    assert {(remark.data["function"], remark.data["launch"]) for remark in remarks} == {("main", 0)}


def test_the_example_in_the_manual_holds():
    page = Path(__file__).parents[2] / "docs" / "kernels.md"
    [example] = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    exec(example, scope := {})
    assert scope["kernel"].sym_name == "square"
