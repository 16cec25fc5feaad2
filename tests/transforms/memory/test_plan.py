import numpy as np
import pytest
from filechecked import same_results, transformed

import terrace
from terrace.dialects import func, memref, scf
from terrace.interpreter import Interpreter
from terrace.transforms.memory import plan_memory

T = "memref<64xf32>"
DOUBLE = f"""
func.func private @double(%x: {T}, %y: {T}) {{
  linalg.add ins(%x, %x : {T}, {T}) outs(%y : {T})
  return
}}"""
X = np.arange(64, dtype=np.float32)


def double(source, target):
    return f"func.call @double({source}, {target}) : ({T}, {T}) -> ()\n"


def fresh(source, target):
    return f"{target} = memref.alloc() : {T}\n{double(source, target)}"


def planned(text, *arguments):
    remarks = []
    module = transformed(text, plan_memory, entry="main", remarks=remarks)
    if arguments:
        same_results(text, module, *arguments)
    (remark,) = remarks
    return module, remark


def allocations(module):
    return [
        ("arena " if "terrace.arena" in op.attributes else "") + str(op.result.type)
        for op in module.find(memref.Alloc)
    ]


def test_a_chain_of_temporaries_shares_two_places_and_the_result_is_its_own():
    steps = "".join(fresh(f"%t{i}", f"%t{i + 1}") for i in range(6))
    text = f"{DOUBLE} func.func @main(%t0: {T}) -> {T} {{ {steps} return %t6 : {T} }}"
    module, remark = planned(text, X)
    assert allocations(module) == ["arena memref<512xi8>", T]
    assert len(module.find(memref.Dealloc)) == 1
    assert remark.data["peak_bytes"] == remark.data["arena_live_bytes"] == 512
    assert [buffer["bytes"] for buffer in remark.data["alive"]] == [256, 256]
    assert len(remark.notes) == 2


def test_what_a_loop_reads_on_every_trip_is_kept_from_its_temporaries():
    text = f"""{DOUBLE}
    func.func @main(%x: {T}, %n: index) {{
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      {fresh("%x", "%kept")}
      scf.for %i = %c0 to %n step %c1 {{
        {fresh("%kept", "%a")} {fresh("%a", "%b")} {fresh("%b", "%c")} {double("%c", "%x")}
      }}
      return
    }}"""
    assert allocations(planned(text, X, 3)[0]) == ["arena memref<768xi8>"]


def test_a_callee_s_temporaries_and_results_are_in_its_caller_s_arena():
    text = f"""{DOUBLE}
    func.func private @quadruple(%x: {T}) -> {T} {{
      {fresh("%x", "%a")} {fresh("%a", "%b")} return %b : {T}
    }}
    func.func @main(%x: {T}) -> {T} {{
      %a = call @quadruple(%x) : ({T}) -> {T}
      %b = call @quadruple(%a) : ({T}) -> {T}
      return %b : {T}
    }}"""
    assert allocations(planned(text, X)[0]) == ["arena memref<512xi8>", T]


@pytest.mark.parametrize("trips", range(5))
@pytest.mark.parametrize(("second", "buffers"), [("%older", 2), ("%old", 3)])
def test_a_loop_that_replaces_a_buffer_rotates_a_few(trips, second, buffers):
    text = f"""
    func.func @main(%x: {T}, %n: index) {{
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %r:2 = scf.for %i = %c0 to %n step %c1 iter_args(%old = %x, %older = %x) -> ({T}, {T}) {{
        %new = memref.alloc() : {T}
        linalg.add ins(%old, %old : {T}, {T}) outs(%new : {T})
        linalg.add ins(%new, %older : {T}, {T}) outs(%new : {T})
        scf.yield %new, {second} : {T}, {T}
      }}
      memref.copy %r#0, %x : {T} to {T}
      return
    }}"""
    assert allocations(planned(text, X, trips)[0]) == [f"arena memref<{256 * buffers}xi8>"]


@pytest.mark.parametrize("size", [-1, 0, 3])
@pytest.mark.parametrize(("length", "in_loop"), [("%n", 0), ("%i", 1)])
def test_a_dynamic_allocation_leaves_a_loop_if_its_size_does(size, length, in_loop):
    text = f"""
    func.func @main(%n: index, %v: f32) {{
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      scf.for %i = %c0 to %n step %c1 {{
        %a = memref.alloc({length}) : memref<?xf32>
        linalg.fill ins(%v : f32) outs(%a : memref<?xf32>)
      }}
      return
    }}"""
    module, remark = planned(text, size, np.float32(1))
    assert len(module.find(scf.For)[0].find(memref.Alloc)) == in_loop
    assert remark.data["dynamic_allocations"] == 1


def test_parallel_trips_do_not_share_a_temporary():
    text = f"""{DOUBLE}
    func.func private @work(%x: {T}) {{ {fresh("%x", "%a")} return }}
    func.func @main(%x: {T}) {{
      scf.forall (%i) in (2) {{
        {fresh("%x", "%a")}
        func.call @work(%a) : ({T}) -> ()
      }}
      return
    }}"""
    assert allocations(planned(text, X)[0]) == [T, T]


@pytest.mark.parametrize(
    ("body", "marked"),
    [
        (fresh("%x", "%a"), True),
        (fresh("%x", "%a") + double("%a", "%a"), False),
        (double("%x", "%y"), False),
        (f"%k = memref.get_global @k : {T}\n{double('%k', '%y')}", True),
        (
            fresh("%x", "%a")
            + fresh("%a", "%b")
            + f"%s = arith.select %c, %a, %b : {T}\n{double('%s', '%b')}",
            False,
        ),
    ],
)
def test_noalias_needs_every_call_to_keep_the_destination_apart(body, marked):
    text = f"""{DOUBLE}
    memref.global "private" constant @k : {T} = dense<1.0>
    func.func @main(%x: {T}, %y: {T}, %c: i1) {{ {body} return }}"""
    callee = planned(text)[0].find(func.Func)[0]
    assert [bool(callee.argument_attribute(i, "llvm.noalias")) for i in range(2)] == [marked] * 2


def test_noalias_is_withheld_from_what_a_callee_may_reach_through_a_global():
    text = f"""
    memref.global "private" @g : {T} = dense<1.0>
    func.func private @f(%x: {T}, %y: {T}) {{
      %g = memref.get_global @g : {T}
      linalg.add ins(%x, %y : {T}, {T}) outs(%g : {T})
      return
    }}
    func.func @main() {{
      %g = memref.get_global @g : {T}
      %a = memref.alloc() : {T}
      call @f(%g, %a) : ({T}, {T}) -> ()
      return
    }}"""
    callee = planned(text)[0].find(func.Func)[0]
    assert [bool(callee.argument_attribute(i, "llvm.noalias")) for i in range(2)] == [False, True]


def test_a_loop_with_no_trips_allocates_nothing_large():
    program = terrace.compile(
        terrace.parse("""
    func.func @main(%trips: index, %size: index) -> index {
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %last = scf.for %i = %c0 to %trips step %c1 iter_args(%_ = %c0) -> index {
        %buffer = memref.alloc(%size) : memref<?xindex>
        memref.store %i, %buffer[%i] : memref<?xindex>
        %read = memref.load %buffer[%i] : memref<?xindex>
        scf.yield %read : index
      }
      return %last : index
    }""")
    )
    assert (program(0, 2**59), program(3, 3)) == (0, 2)


SCRATCH = """%m = memref.alloc({sizes}) : {type}
  linalg.fill ins(%x : f32) outs(%m : {type})"""


@pytest.mark.parametrize(
    "loop",
    [
        "scf.while : () -> () {{ scf.condition(%false) }} do {{ {} scf.yield }}",
        "scf.for %i = %c0 to %trips step %c1 {{ {} }}",
    ],
)
@pytest.mark.parametrize("sizes", ["%vast, %vast, %vast, %vast", "%n, %n, %n, %n"])
def test_a_loop_that_makes_no_trip_allocates_nothing_absurd(loop, sizes):
    text = f"""func.func @main(%a: memref<?xf32>, %vast: index, %trips: index, %x: f32) {{
      %false = arith.constant false
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %n = memref.dim %a, %c0 : memref<?xf32>
      {loop.format(SCRATCH.format(sizes=sizes, type="memref<?x?x?x?xf32>"))}
      return
    }}"""
    planned(text, np.zeros(2**15, np.float32), 2**60, 0, np.float32(1))


def test_a_buffer_that_no_machine_has_room_for_fails_on_its_own_line():
    type = f"memref<{2**44}xf32>"
    body = SCRATCH.format(sizes="", type=type)
    module, _ = planned(f"func.func @main(%x: f32) {{ {body} return }}")
    assert allocations(module) == [type]


FREED_BY_HAND = {
    "a trip later": f"""
      {fresh("%x", "%first")}
      %r = scf.for %i = %c0 to %c4 step %c1 iter_args(%old = %first) -> {T} {{
        {fresh("%old", "%new")}
        memref.dealloc %old : {T}
        scf.yield %new : {T}
      }}""",
    "after a choice": f"""
      %r = scf.if %p -> {T} {{ {fresh("%x", "%a")} scf.yield %a : {T} }}
           else {{ {fresh("%x", "%b")} scf.yield %b : {T} }}""",
    "after a callee's choice": f"%r = func.call @choose(%x, %p) : ({T}, i1) -> {T}",
}


@pytest.mark.parametrize("name", FREED_BY_HAND)
def test_a_buffer_that_is_freed_by_hand_under_another_name_stays_where_it_is(name):
    text = f"""{DOUBLE}
    func.func private @choose(%x: {T}, %p: i1) -> {T} {{
      {FREED_BY_HAND["after a choice"]}
      return %r : {T}
    }}
    func.func @main(%x: {T}, %p: i1) {{
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %c4 = arith.constant 4 : index
      {FREED_BY_HAND[name]}
      {double("%r", "%x")}
      memref.dealloc %r : {T}
      return
    }}"""
    module, _ = planned(text, X, True)
    Interpreter(module, check_leaks=True).call("main", [X.copy(), False])
