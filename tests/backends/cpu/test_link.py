"""Kernels compiled on their own and linked: sharing, faults and globals."""

import pickle

import numpy as np
import pytest
from native import agree, native, outlined

import terrace
from terrace.backends.binary import compile_kernels
from terrace.backends.cpu import server
from terrace.backends.cpu.binary import binary_of
from terrace.dialects import gpu
from terrace.ir.pipeline import Context


def launch(body, blocks=("%n", "%c1", "%c1"), threads=("%c1", "%c1", "%c1"), buffers=""):
    return f"""
      gpu.launch blocks(%bx, %by, %bz) in (%gx = {blocks[0]}, %gy = {blocks[1]}, %gz = {blocks[2]})
          threads(%tx, %ty, %tz) in (%sx = {threads[0]}, %sy = {threads[1]}, %sz = {threads[2]})
          {buffers} {{
        {body}
        gpu.terminator
      }}"""


def scale(factor, message="too big", op="mulf"):
    return launch(f"""%x = memref.load %a[%bx] : memref<?xf32>
        %k = arith.constant {factor} : f32
        %limit = arith.constant 100.0 : f32
        %small = arith.cmpf olt, %x, %limit : f32
        cf.assert %small, "{message}"
        %y = arith.{op} %x, %k : f32
        memref.store %y, %a[%bx] : memref<?xf32>""")


def main(*parts, arguments="%a: memref<?xf32>"):
    return f"""func.func @main({arguments}) {{
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %c2 = arith.constant 2 : index
      %n = memref.dim %a, %c0 : memref<?xf32>
      {"".join(parts)}
      return
    }}"""


def test_kernels_that_differ_in_constants_and_messages_share_code():
    text = main(scale(3.0), scale(5.0, "other"), scale(5.0, op="addf"))
    compilation = outlined(text)
    compile_kernels(compilation.module, context=compilation.context)
    first, second, third = map(binary_of, compilation.module.find(gpu.Module))
    assert first == second != third
    reread = terrace.parse(str(compilation.module))
    assert binary_of(reread.find(gpu.Module)[0]) == first
    agree(text, [np.arange(5, dtype=np.float32)], [np.zeros(0, np.float32)])


def test_only_a_changed_kernel_is_compiled_again(monkeypatch):
    native(main(scale(3.0), scale(5.0, op="addf")))
    compiled, ask = [], server.Server.ask
    monkeypatch.setattr(
        server.Server, "ask", lambda self, asked: compiled.append(asked[1]) or ask(self, asked)
    )
    native("\n\n" + main(scale(3.0), scale(5.0, op="remf")).replace("@main", "@other"))
    assert ["frem" in text for text in compiled if "define i32 @kernel" in text] == [True]


@pytest.mark.parametrize("threads", [1, 3])
def test_a_fault_names_its_own_line_and_the_program_goes_on(threads):
    text = main(scale(30.0, "first"), scale(2.0, r"second \22 %s"))
    run = native(text, threads=threads)
    for value, message in (200, "first"), (5, 'second " %s'):
        with pytest.raises(terrace.ExecutionError) as caught:
            run(np.float32([1] * 50 + [value]))
        assert caught.value.message == message
        assert message[:5] in text.splitlines()[caught.value.location.line - 1]
    run(data := np.ones(50, np.float32))
    assert (data == 60).all()


def test_every_block_and_thread_runs_once():
    ids = ", ".join(f"%{kind}{axis}" for kind in "bt" for axis in "xyz")
    type = "memref<3x2x2x2x1x3xindex>"
    body = f"""%old = memref.load %out[{ids}] : {type}
        memref.store %gx, %own[] : memref<index, 5>
        %more = memref.load %own[] : memref<index, 5>
        %new = arith.addi %old, %more : index
        memref.store %new, %out[{ids}] : {type}"""
    text = launch(
        body, ("%n", "%c2", "%c2"), ("%c2", "%c1", "%n"), "private(%own: memref<index, 5>)"
    )
    out = np.zeros((3, 2, 2, 2, 1, 3), np.int64)
    native(main(text, arguments=f"%a: memref<?xf32>, %out: {type}"))(np.zeros(3, np.float32), out)
    assert (out == 3).all()


COUNTER = """
memref.global "private" @count : memref<i32> = dense<5>
func.func @main() -> memref<i32> {
  %one = arith.constant 1 : i32
  %g = memref.get_global @count : memref<i32>
  %old = memref.load %g[] : memref<i32>
  %new = arith.addi %old, %one : i32
  memref.store %new, %g[] : memref<i32>
  return %g : memref<i32>
}"""


@pytest.mark.parametrize("target", ["cpu", "reference"])
def test_a_mutable_global_is_one_object_a_program(target):
    module = terrace.parse(COUNTER)
    first, second = (terrace.compile(module, target=target) for _ in range(2))
    assert [first(), first(), second()] == [6, 7, 6]


@pytest.mark.parametrize("kind", ["", "constant"])
def test_a_global_has_the_alignment_that_it_asks_for(kind):
    text = f"""
    memref.global "private" {kind} @g : memref<2xi32> = dense<[4, 5]> {{alignment = 65536}}
    func.func @main() -> (index, memref<2xi32>) {{
      %g = memref.get_global @g : memref<2xi32>
      %at = memref.extract_aligned_pointer_as_index %g : memref<2xi32> -> index
      return %at, %g : index, memref<2xi32>
    }}"""
    program = terrace.compile(terrace.parse(text))
    for address, data in program(), pickle.loads(pickle.dumps(program))():
        assert (address % 65536, data.tolist()) == (0, [4, 5])


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("", "which nothing defines"),
        (f"= dense<1.0> {{alignment = {2**40}}}", "too large an alignment"),
    ],
)
def test_a_global_that_cannot_be_made_is_refused(value, message):
    with pytest.raises(terrace.UnsupportedError, match=f"test.mlir:1:.*{message}"):
        native(f"""memref.global @g : memref<4xf32> {value}
        func.func @main() -> memref<4xf32> {{
          %g = memref.get_global @g : memref<4xf32>
          return %g : memref<4xf32>
        }}""")


def test_a_result_whose_address_is_looked_at_through_a_view_keeps_its_alignment():
    run = native("""func.func @main() -> (memref<4xi8>, index) {
      %m = memref.alloc() {alignment = 4096} : memref<4xi8>
      %view = memref.cast %m : memref<4xi8> to memref<?xi8>
      %at = memref.extract_aligned_pointer_as_index %view : memref<?xi8> -> index
      return %m, %at : memref<4xi8>, index
    }""")
    results = [run() for _ in range(4)]
    assert [address % 4096 for _, address in results] == [0] * 4


def test_a_kernel_takes_no_function_of_the_host():
    text = main(launch("func.call_indirect %f() : () -> ()")).replace(
        "%n = ",
        "%g = func.constant @g : () -> () %f = call @id(%g) : (() -> ()) -> (() -> ()) %n = ",
    )
    helpers = """func.func @g() { return }
    func.func @id(%f: () -> ()) -> (() -> ()) { return %f : () -> () }"""
    with pytest.raises(terrace.UnsupportedError, match=r"test.mlir:\d+:.*function as a value"):
        native(text + helpers)


def test_a_format_that_does_not_fit_names_its_line():
    run = native(main(launch('gpu.printf "%s", %bx : index')))
    with pytest.raises(terrace.UnsupportedError, match=r"test.mlir:10:.*printf' op has the conv"):
        run(np.zeros(1, np.float32))


def test_the_pass_alone_compiles_affine_loops():
    loop = "affine.for %i = 0 to 4 { affine.store %x, %m[%i] : memref<4xf32> }"
    module = terrace.parse(f"""gpu.module @k {{
      gpu.func @k(%m: memref<4xf32>, %x: f32) kernel {{ {loop} gpu.return }}
    }}""")
    compile_kernels(module, context=Context())
    assert binary_of(module.find(gpu.Module)[0]).code.startswith(b"\x7fELF")


def test_globals_of_vectors_and_without_contents_start_afresh_when_loaded():
    text = """
    memref.global "private" @g : memref<2xvector<3xi16>> = uninitialized
    func.func @main(%v: vector<3xi16>, %i: index) -> vector<3xi16> {
      %g = memref.get_global @g : memref<2xvector<3xi16>>
      %old = memref.load %g[%i] : memref<2xvector<3xi16>>
      memref.store %v, %g[%i] : memref<2xvector<3xi16>>
      return %old : vector<3xi16>
    }"""
    program, v = terrace.compile(terrace.parse(text)), np.int16([1, 2, 3])
    program(v, 1)
    for each, wanted in (program, [1, 2, 3]), (pickle.loads(pickle.dumps(program)), [0, 0, 0]):
        assert each(v, 1).tolist() == wanted
