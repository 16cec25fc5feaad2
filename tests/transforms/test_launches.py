import numpy as np
import pytest
from filechecked import same_results, transformed
from launching import main

from terrace import interpreter
from terrace.dialects import func, gpu, memref, scf
from terrace.ir.symbols import SymbolTable
from terrace.transforms import split_copies
from terrace.transforms.launches import map_to_launches


def mapped(text, *arguments, launches=1, remarks=None):
    module = transformed(text, map_to_launches, remarks=[] if remarks is None else remarks)
    assert len(module.find(gpu.Launch)) == launches
    assert not module.find(scf.Forall)
    if arguments:
        same_results(text, module, *arguments)
    return module


def counters(*shape):
    return np.zeros(shape, np.int64)


def visit(indices, type):
    """Number the cells in the order in which they are visited."""
    return f"""%n = memref.load %clock[] : memref<index>
               %next = arith.addi %n, %c1 : index
               memref.store %next, %clock[] : memref<index>
               memref.store %next, %out[{indices}] : {type}"""


@pytest.mark.parametrize("shape", [(5,), (2, 3), (2, 3, 4), (2, 3, 1, 2, 3)])
def test_blocks_follow_row_major_order(shape):
    type = f"memref<{'x'.join(map(str, shape))}xindex>"
    indices = ", ".join(f"%i{axis}" for axis in range(len(shape)))
    text = main(
        f"%clock: memref<index>, %out: {type}",
        f"scf.forall ({indices}) in ({', '.join(map(str, shape))}) {{ {visit(indices, type)} }}",
    )
    out = counters(*shape)
    interpreter.run(mapped(text), "main", [counters(), out])
    assert out.ravel().tolist() == list(range(1, out.size + 1))


@pytest.mark.parametrize("loop", ["scf.forall", "scf.parallel"])
@pytest.mark.parametrize("bounds", [(1, 6, 2), (0, 6, 1), (3, 3, 1), (5, 1, 1), (4, 5, 3)])
def test_dynamic_bounds_and_empty_ranges(loop, bounds):
    type = "memref<6x6x2x2xindex>"
    text = main(
        f"%clock: memref<index>, %out: {type}, %l: index, %u: index, %s: index",
        f"""{loop} (%i, %j, %k, %m) = (%l, %l, %c0, %c1) to (%u, %u, %c2, %c2)
              step (%s, %s, %c1, %c1) {{ {visit("%i, %j, %k, %m", type)} }}""",
    )
    mapped(text, counters(), counters(6, 6, 2, 2), *bounds)


ROW = """func.func private @row(%out: memref<2x3xindex>, %i: index) {
           scf.forall (%j) in (3) { memref.store %j, %out[%i, %j] : memref<2x3xindex> }
           return
         }
         func.func private @via(%out: memref<2x3xindex>, %i: index) {
           call @row(%out, %i) : (memref<2x3xindex>, index) -> ()
           return
         }"""
CALL = "func.call @via(%out, {}) : (memref<2x3xindex>, index) -> ()"


def test_inner_loops_are_serial_also_through_calls():
    text = main(
        "%out: memref<2x3xindex>",
        f"scf.forall (%k) in (1) {{ scf.forall (%i) in (2) {{ {CALL.format('%i')} }} }}",
        ROW,
    )
    assert len(mapped(text, counters(2, 3)).find(func.Func)) == 3


def test_a_function_stays_parallel_for_the_host_and_is_serial_for_a_launch():
    text = main(
        "%out: memref<2x3xindex>",
        f"{CALL.format('%c1')}\n scf.forall (%i) in (1) {{ {CALL.format('%i')} }}",
        ROW,
    )
    symbols = SymbolTable(mapped(text, counters(2, 3), launches=2))
    assert symbols.lookup("row").find(gpu.Launch)
    assert [call.callee for call in symbols.lookup("main").find(func.Call)] == ["via", "via_serial"]
    assert [call.callee for call in symbols.lookup("via_serial").find(func.Call)] == ["row_serial"]


@pytest.mark.parametrize(
    ("body", "launches", "reason"),
    [
        ("vector.print %i : index", 0, "vector.print"),
        ("func.call @outside() : () -> ()", 0, "external function @outside"),
        ("LAUNCH { gpu.terminator }", 1, "starts a launch"),
    ],
)
def test_a_loop_that_must_stay_on_the_host_says_why(body, launches, reason):
    remarks = []
    text = main("", f"scf.forall (%i) in (2) {{ {body} }}", "func.func private @outside()")
    assert mapped(text, launches=launches, remarks=remarks).find(scf.For)
    [remark] = remarks
    assert remark.kind == "serial" and reason in remark.message


def test_a_loop_on_tensors_is_left_alone():
    text = main(
        "%t: tensor<2xf32>",
        """%r = scf.forall (%i) in (2) shared_outs(%o = %t) -> tensor<2xf32> {
             scf.forall.in_parallel {}
           }""",
    )
    assert transformed(text, map_to_launches).find(scf.Forall)


def scratch(body, before=""):
    text = main("%out: memref<2xindex>, %n: index", f"scf.forall (%i) in (2) {{ {body} }}", before)
    module = mapped(text, counters(2), 3)
    return module.find(gpu.Launch)[0].workgroup_attributions, len(module.find(memref.Allocation))


def test_static_temporaries_become_scratch_also_in_inner_loops():
    assert scratch(
        """%a = memref.alloca() : memref<index>
           memref.store %i, %a[] : memref<index>
           scf.for %j = %c0 to %n step %c1 {
             %t = memref.alloc() {alignment = 64} : memref<4xindex>
             %v = memref.cast %t : memref<4xindex> to memref<?xindex>
             memref.store %j, %v[%c1] : memref<?xindex>
             %x = memref.load %t[%c1] : memref<4xindex>
             %y = memref.load %a[] : memref<index>
             %z = arith.addi %x, %y : index
             memref.store %z, %out[%i] : memref<2xindex>
             memref.dealloc %v : memref<?xindex>
           }"""
    ) == (2, 0)


def test_dynamic_temporaries_stay():
    assert scratch("%t = memref.alloca(%n) : memref<?xindex>") == (0, 1)


def test_a_temporary_that_the_next_trip_reads_stays():
    assert scratch(
        """%first = memref.alloc() : memref<index>
           memref.store %i, %first[] : memref<index>
           %last = scf.for %j = %c0 to %n step %c1 iter_args(%old = %first) -> memref<index> {
             %new = memref.alloc() : memref<index>
             memref.store %c8, %new[] : memref<index>
             %x = memref.load %old[] : memref<index>
             %y = arith.addi %x, %c1 : index
             memref.store %y, %new[] : memref<index>
             scf.yield %new : memref<index>
           }
           %r = memref.load %last[] : memref<index>
           memref.store %r, %out[%i] : memref<2xindex>"""
    ) == (1, 1)


@pytest.mark.parametrize(
    ("callee", "expected"), [("", (1, 0)), ("memref.dealloc %t : memref<f32>", (0, 1))]
)
def test_a_temporary_that_a_callee_frees_stays(callee, expected):
    body = "%t = memref.alloc() : memref<f32>\n func.call @f(%t) : (memref<f32>) -> ()"
    assert (
        scratch(body, f"func.func private @f(%t: memref<f32>) {{ {callee}\n return }}") == expected
    )


def round_trip(type, sizes=""):
    return main(
        f"%x: {type}, %y: {type}, %n: index",
        f"""%t = memref.alloc({sizes}) : {type}
            memref.copy %x, %t : {type} to {type}
            memref.copy %t, %y : {type} to {type}""",
    )


def test_only_big_copies_are_split():
    mapped(round_trip("memref<100x1000xf32>"), launches=0)
    x = np.arange(301_000, dtype=np.float32).reshape(301, 1000)
    module = mapped(round_trip("memref<301x1000xf32>"), x, np.zeros_like(x), 0, launches=2)
    assert module.find(gpu.Launch)[0].grid_x.producer.value.value == 5


@pytest.mark.parametrize("rows", [0, 1, 11])
def test_dynamic_copies_are_split(rows, monkeypatch):
    monkeypatch.setattr(split_copies, "PIECE_BYTES", 64)
    x = np.arange(rows * 3).reshape(rows, 3)
    mapped(round_trip("memref<?x3xi64>", "%n"), x, np.zeros_like(x), rows, launches=2)


@pytest.mark.parametrize("columns", [0, 1, 3, 19])
@pytest.mark.parametrize("static", [False, True])
def test_strided_copies_are_split(columns, static, monkeypatch):
    monkeypatch.setattr(split_copies, "PIECE_BYTES", 64)
    size, operand = (columns, columns) if static else ("?", "%n")
    part, dense = (
        f"memref<4x5x{size}xi64, strided<[120, 20, 1], offset: 21>>",
        f"memref<4x5x{size}xi64>",
    )
    text = main(
        f"%x: memref<4x6x20xi64>, %y: {dense}, %n: index",
        f"""%t = memref.alloc({"" if static else "%n"}) : {dense}
            %s = memref.subview %x[0, 1, 1] [4, 5, {operand}] [1, 1, 1]
              : memref<4x6x20xi64> to {part}
            memref.copy %s, %t : {part} to {dense}
            memref.copy %t, %y : {dense} to {dense}""",
    )
    x, launches = np.arange(480).reshape(4, 6, 20), 0 if static and not columns else 2
    mapped(text, x, counters(4, 5, columns), columns, launches=launches)


def test_a_copy_between_buffers_that_may_overlap_stays_whole():
    type = "memref<?xf32>"
    mapped(main(f"%x: {type}, %y: {type}", f"memref.copy %x, %y : {type} to {type}"), launches=0)


@pytest.mark.parametrize(("second", "launches"), [("%t", 1), ("%x", 0)])
def test_a_callee_splits_its_copy_only_if_every_call_passes_distinct_buffers(second, launches):
    type = "memref<?xf32>"
    text = main(
        f"%x: {type}",
        f"""%t = memref.alloc(%c8) : {type}
            call @f(%x, %t) : ({type}, {type}) -> ()
            call @f({second}, %x) : ({type}, {type}) -> ()""",
        f"""func.func private @f(%a: {type}, %b: {type}) {{
              memref.copy %a, %b : {type} to {type}
              return
            }}""",
    )
    mapped(text, launches=launches)


@pytest.mark.parametrize(("lower", "upper", "trips"), [(3, -3, 0), (-3, 3, 6)])
def test_bounds_may_be_further_apart_than_an_index_holds(lower, upper, trips):
    type = "memref<index>"
    text = main(
        f"%clock: {type}, %out: {type}, %lower: index, %upper: index, %step: index",
        f"scf.forall (%i) = (%lower) to (%upper) step (%step) {{ {visit('', type)} }}",
    )
    out = counters()
    interpreter.run(mapped(text), "main", [counters(), out, lower << 61, upper << 61, 1 << 61])
    assert out == trips
