"""Host code that shares buffers with kernels, and what may and may not be replayed."""

import numpy as np
import pytest
from new_process import run_python

import terrace


def launch(body, threads=4):
    return f"""
  gpu.launch blocks(%bx, %by, %bz) in (%gx = %c1, %gy = %c1, %gz = %c1)
             threads(%t, %ty, %tz) in (%sx = %c{threads}, %sy = %c1, %sz = %c1) {{
    {body}
    gpu.terminator
  }}"""


def compiled(signature, body, before="", target="cuda-sim", **options):
    constants = "".join(f"  %c{n} = arith.constant {n} : index\n" for n in (0, 1, 4, 2048))
    text = f"{before}\nfunc.func @main{signature} {{\n{constants}{body}\n}}"
    return terrace.compile(terrace.parse(text), target=target, **options)


def double(name, type="memref<4xi32>"):
    return launch(f"""%v = memref.load {name}[%t] : {type}
    %w = arith.addi %v, %v : i32
    memref.store %w, {name}[%t] : {type}""")


def numbers(*values):
    return np.array(values, np.int32)


def test_host_and_kernels_see_each_others_writes():
    program = compiled(
        "(%m: memref<4xi32>) -> i32",
        f"""{double("%m")}
        %x = memref.load %m[%c1] : memref<4xi32>
        memref.store %x, %m[%c0] : memref<4xi32>
        {double("%m")}
        %y = memref.load %m[%c0] : memref<4xi32>
        return %y : i32""",
    )
    for start in (1, 5):
        assert program(m := numbers(0, start, 2, 3)) == 4 * start
        assert list(m) == [4 * start, 4 * start, 8, 12]


def test_a_vector_on_the_host_may_reach_past_its_view():
    view = "%first[%c0] : memref<1xi32, strided<[1]>>, vector<3xi32>"
    program = compiled(
        "(%m: memref<4xi32>)",
        f"""{double("%m")}
        %first = memref.subview %m[0] [1] [1] : memref<4xi32> to memref<1xi32, strided<[1]>>
        %x = vector.load {view}
        %y = arith.muli %x, %x : vector<3xi32>
        vector.store %y, {view}
        {double("%m")}
        return""",
    )
    program(m := numbers(1, 2, 3, 4))
    assert list(m) == [8, 32, 72, 16]


def test_a_global_lasts_between_calls():
    program = compiled(
        "() -> memref<4xi32>",
        f"%g = memref.get_global @g : memref<4xi32> {double('%g')} return %g : memref<4xi32>",
        'memref.global "private" @g : memref<4xi32> = dense<[1, 2, 3, 4]>',
    )
    results = [program() for _ in range(3)]
    assert [result[0] for result in results] == [2, 4, 8]


def test_a_replay_follows_the_scalars_and_the_arrays():
    store = launch("memref.store %n, %m[%t] : memref<4xi32>")
    program = compiled("(%m: memref<4xi32>, %n: i32)", f"{store} return")
    for n in (3, 3, 3, 4):
        program(m := numbers(0, 0, 0, 0), n)
        assert list(m) == [n] * 4


def test_externals_run_in_every_call():
    seen = []
    program = compiled(
        "(%m: memref<4xi32>)",
        f"{double('%m')} call @see(%m) : (memref<4xi32>) -> () {double('%m')} return",
        "func.func private @see(memref<4xi32>)",
        externals={"see": lambda m: seen.append(int(m[0])) or m.fill(7)},
    )
    for start in (1, 2):
        program(m := numbers(start, 0, 0, 0))
        assert list(m) == [14] * 4
    assert seen == [2, 4]


@pytest.mark.parametrize("step", [2, -3])
def test_a_strided_memref_is_written_in_place(step):
    type = "memref<4xi32, strided<[?], offset: ?>>"
    program = compiled(f"(%m: {type})", f"{double('%m', type)} return")
    got, want = np.arange(16, dtype=np.int32), np.arange(16, dtype=np.int32)
    program(got[::step][1:5])
    want[::step][1:5] *= 2
    assert np.array_equal(got, want)


def test_memrefs_that_overlap_stay_one_memory():
    program = compiled(
        "(%a: memref<4xi32>, %b: memref<4xi32>)", f"{double('%a')} {double('%b')} return"
    )
    m = numbers(1, 2, 3, 4, 5)
    program(m[:4], numbers(0, 0, 0, 0))
    program(m[:4], m[:4])
    assert list(m) == [8, 16, 24, 32, 5]
    with pytest.raises(terrace.InputError, match="overlaps argument 0"):
        program(m[:4], m[1:])


def test_a_failed_assertion_names_its_line_and_does_not_last():
    body = """%v = memref.load %m[%t] : memref<4xi32>
    %i = arith.index_cast %v : i32 to index
    memref.store %v, %out[%i] : memref<4xi32>"""
    program = compiled("(%m: memref<4xi32>, %out: memref<4xi32>)", f"{launch(body)} return")
    for _ in range(2):
        program(numbers(3, 2, 1, 0), out := numbers(9, 9, 9, 9))
        assert list(out) == [0, 1, 2, 3]
        with pytest.raises(terrace.ExecutionError, match=r"memref\.store") as caught:
            program(numbers(3, 2, 77, 0), out)
        assert "%out[%i]" in caught.value.location.quote()[0]


def test_a_block_that_no_gpu_has_is_refused():
    store = launch("memref.store %t, %m[%t] : memref<2048xindex>", threads=2048)
    with pytest.raises(terrace.Error, match="1024"):
        compiled("(%m: memref<2048xindex>)", f"{store} return")(np.zeros(2048, np.int64))


def test_a_kernel_prints_in_every_call(capsys):
    body = """%x = arith.constant 1.5 : f32
    %n = arith.constant -3 : i32
    gpu.printf "%d %.2f %lld%%\\n", %n, %x, %t : i32, f32, index"""
    program = compiled("()", f"{launch(body, threads=1)} return")
    program(), program()
    assert capsys.readouterr().out == "-3 1.50 0%\n" * 2


def test_llvm_stays_unloaded():
    script = """if True:
      import sys, numpy, terrace
      text = '''func.func @main(%x: tensor<9xf32>) -> tensor<9xf32> {
        %y = math.exp %x : tensor<9xf32>
        return %y : tensor<9xf32> }'''
      y = terrace.compile(terrace.parse(text), target="cuda-sim")(numpy.zeros(9, "f4"))
      assert (y == 1).all() and "llvmlite.binding" not in sys.modules"""
    run_python(script)


def test_a_result_goes_into_the_callers_array():
    text = """
    func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
      %y = arith.addf %x, %x : tensor<4xf32>
      return %y : tensor<4xf32>
    }"""
    program, x = terrace.compile(terrace.parse(text), target="cuda-sim"), np.ones(4, np.float32)
    out = np.zeros_like(x)
    assert program(x, out=out) is out and np.array_equal(out, x + x)


@pytest.mark.parametrize("wrap", [str, launch], ids=["on the host", "in a kernel"])
def test_a_fault_reads_as_it_does_on_a_cpu(wrap):
    check, said = wrap('cf.assert %ok, "not so"'), []
    for target in "cpu", "cuda-sim":
        with pytest.raises(terrace.ExecutionError) as caught:
            compiled("(%ok: i1)", f"{check} return", target=target)(False)
        said.append(str(caught.value))
    assert said[0] == said[1]


def test_an_assertion_in_a_loop_on_the_host_holds_for_every_trip():
    body = """scf.for %i = %c0 to %c2048 step %c1 {
      %ok = arith.cmpi ne, %i, %bad : index
      cf.assert %ok, "not so"
    }
    return"""
    program = compiled("(%bad: index)", body)
    program(2048)
    with pytest.raises(terrace.ExecutionError, match="not so"):
        program(2047)
