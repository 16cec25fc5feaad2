"""`--pipeline-loops` on loops that pass tiles through shared memory."""

from dataclasses import replace

import numpy as np
import pytest
from filechecked import same_results, transformed
from on_gpu import agree

import terrace
from terrace import interpreter, target
from terrace.dialects import gpu, nvgpu, scf
from terrace.ir.pipeline import Step
from terrace.ir.syntax import parse_text
from terrace.transforms.pipelining import Options, pipeline_loops

TILE = "memref<2x4xf32, #gpu.address_space<workgroup>>"
ALIGNED = "{in_bounds = [true], terrace.aligned}"


def fill(name="%v", column="%c0", lanes=4, marks=ALIGNED, padding="%zero", source="%x"):
    return f"""
    {name}_mask = vector.broadcast %ok : i1 to vector<{lanes}xi1>
    {name} = vector.transfer_read {source}[%row, {column}], {padding}, {name}_mask {marks}
        : memref<?x4xf32>, vector<{lanes}xf32>
    vector.transfer_write {name}, %tile[%t, {column}] {marks} : vector<{lanes}xf32>, {TILE}"""


def program(filling, using="", after="", before=""):
    """Two threads each bring a row of a tile, and each then uses the whole tile."""
    return f"""
    func.func @main(%x: memref<?x4xf32>, %y: memref<?x4xf32>, %out: memref<2xf32>) -> f32 {{
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %c2 = arith.constant 2 : index
      %zero = arith.constant 0.0 : f32
      %one = arith.constant 1.0 : f32
      %n = memref.dim %x, %c0 : memref<?x4xf32>
      gpu.launch blocks(%bx, %by, %bz) in (%gx = %c1, %gy = %c1, %gz = %c1)
                 threads(%t, %ty, %tz) in (%sx = %c2, %sy = %c1, %sz = %c1)
                 workgroup(%tile : {TILE}, %spare : {TILE}) {{
        {before}
        %total = scf.for %i = %c0 to %n step %c2 iter_args(%sum = %zero) -> f32 {{
          %row = arith.addi %i, %t : index
          %ok = arith.cmpi slt, %row, %n : index
          {filling}
          gpu.barrier
          %all = vector.transfer_read %tile[%c0, %c0], %zero : {TILE}, vector<2x4xf32>
          %twice = arith.addf %sum, %sum : f32
          %next = vector.contract {{indexing_maps = [affine_map<(j, k) -> (j, k)>,
              affine_map<(j, k) -> (j, k)>, affine_map<(j, k) -> ()>],
              iterator_types = ["reduction", "reduction"]}} %all, %all, %twice
              : vector<2x4xf32>, vector<2x4xf32> into f32
          {using}
          gpu.barrier
          scf.yield %next : f32
        }}
        {after}
        memref.store %total, %out[%t] : memref<2xf32>
        gpu.terminator
      }}
      %first = memref.load %out[%c0] : memref<2xf32>
      return %first : f32
    }}"""


def pipelined(text, stages=3, room=1024):
    remarks, card = [], replace(target.GPUS["sm_80"], shared_bytes=room)
    module = transformed(text, Step(pipeline_loops, Options(stages)), remarks=remarks, gpu=card)
    return module, remarks[0]


def arguments(rows):
    x = np.arange(1, 4 * rows + 1, dtype=np.float32).reshape(rows, 4)
    return x, -2 * x, np.zeros(2, np.float32)


SCALARS = "\n".join(
    f"""%k{k} = arith.constant {k} : index
        %s{k} = memref.load %x[%i, %k{k}] : memref<?x4xf32>
        memref.store %s{k}, %tile[%t, %k{k}] : {TILE}"""
    for k in range(4)
)
SQUARE = f"""%v = vector.load %x[%i, %c0] {{terrace.aligned}} : memref<?x4xf32>, vector<2x2xf32>
    %left = arith.muli %t, %c2 : index
    vector.store %v, %tile[%c0, %left] {{terrace.aligned}} : {TILE}, vector<2x2xf32>"""
PLAIN = "{in_bounds = [true]}"
FILLINGS = {
    "whole": (fill(), 1),
    "halves": (fill(lanes=2) + fill("%w", "%c2", 2), 2),
    "scalars": (SCALARS, 4),
    "one half unaligned": (fill(lanes=2) + fill("%w", "%c2", 2, PLAIN), 1),
    "padded with ones": (fill(padding="%one"), 0),
    "stored twice": (fill() + fill("%w", "%c2", 2, source="%y"), 0),
}


@pytest.mark.parametrize("name", FILLINGS)
@pytest.mark.parametrize("stages", [2, 3, 5])
def test_tiles_rotate_with_one_barrier_a_trip(name, stages):
    filling, copies = FILLINGS[name]
    module, remark = pipelined(text := program(filling), stages)
    [loop] = module.find(scf.For)
    assert remark.data["stages"] == (stages if copies else 2)
    assert (len(loop.find(nvgpu.AsyncCopy)), len(loop.find(gpu.Barrier))) == (copies, 1)
    for rows in 0, 1, 4, 13:
        same_results(text, module, *arguments(rows))


@pytest.mark.parametrize(
    ("right", "wrong", "fault"),
    [
        ("numGroups = 1", "numGroups = 2", "still in flight"),
        ("gpu.barrier", "", "undefined"),
        ("arith.constant 3 : i32", "arith.constant 2 : i32", "still in flight"),
    ],
    ids=["a short wait", "no barrier", "a buffer too few"],
)
def test_the_interpreter_traps_data_in_flight(right, wrong, fault):
    text = str(pipelined(program(fill()))[0])
    assert right in text
    broken = parse_text(text.replace(right, wrong))
    with pytest.raises(terrace.Error, match=fault):
        interpreter.run(broken, "main", list(arguments(12)))


def test_stages_that_do_not_fit():
    module, remark = pipelined(program(fill()), stages=5, room=4 * 32)
    assert remark.data["stages"] == 3
    assert "memref<3x2x4xf32" in str(module)
    assert remark.notes[0].message == (
        "5 stages need 192 bytes of shared memory, and there are 128:"
        " %tile takes 32 bytes a stage, %spare takes 32 bytes"
    )


@pytest.mark.parametrize(("room", "stages"), [(1024, 4), (96, 2), (95, 1)])
def test_the_budget_decides_when_nobody_asks(room, stages):
    module, remark = pipelined(program(fill()), stages=0, room=room)
    assert remark.data["stages"] == stages
    assert f"terrace.num_stages = {stages}" in str(module)


def test_barriers_that_order_other_stores_stay():
    before = "memref.store %one, %y[%t, %c0] : memref<?x4xf32>"
    text = program(fill(), f"memref.store %next, %spare[%t, %c0] : {TILE}", before=before)
    module, _ = pipelined(text)
    [loop] = module.find(scf.For)
    assert len(loop.find(gpu.Barrier)) == 2
    assert module.find(gpu.Barrier)[0].is_before(loop)
    same_results(text, module, *arguments(7))


def test_a_square_is_no_single_copy():
    module, _ = pipelined(text := program(SQUARE))
    assert not module.find(nvgpu.AsyncCopy)
    same_results(text, module, *arguments(10))


def test_a_layout_without_strides_loads_into_registers():
    pairs = "memref<?x4xf32, affine_map<(i, j) -> (i floordiv 2, j, i mod 2)>>"
    module, remark = pipelined(program(SCALARS).replace("memref<?x4xf32>", pairs))
    assert remark.data["stages"] == 2 and not module.find(nvgpu.AsyncCopy)


def test_a_view_that_each_trip_makes_reaches_the_gpu():
    view = "memref<1x4xf32, strided<[4, 1], offset: ?>>"
    filling = SCALARS.replace("%x[%i,", "%w[%c0,").replace("memref<?x4xf32>", view)
    text = program(
        f"%w = memref.subview %x[%i, 0] [1, 4] [1, 1] : memref<?x4xf32> to {view}\n{filling}"
    )
    assert pipelined(text)[1].data["stages"] == 2
    agree(text, arguments(6))


def test_views_of_a_wide_matrix_take_no_memory_of_a_thread():
    whole = "memref<4x100000xf32>"
    rows, part = (f"memref<{n}x4xf32, strided<[100000, 1], offset: ?>>" for n in (4, 3))
    filling = f"""%rows = memref.subview %wide[0, %i] [4, 4] [1, 1] : {whole} to {rows}
        %part = memref.subview %rows[1, 0] [3, 4] [1, 1] : {rows} to {part}
        %v = vector.transfer_read %part[%t, %c0], %zero {PLAIN} : {part}, vector<4xf32>
        vector.transfer_write %v, %tile[%t, %c0] {PLAIN} : vector<4xf32>, {TILE}"""
    text = program(
        filling,
        f"%late = memref.load %part[%c2, %t] : {part}\n%more = arith.addf %next, %late : f32",
    )
    text = text.replace("yield %next", "yield %more").replace("@main(", f"@main(%wide: {whole}, ")
    text = text.replace("memref.dim %x, %c0 : memref<?x4xf32>", "arith.constant 6 : index")
    assert pipelined(text)[1].data["stages"] == 2
    wide = np.arange(400000, dtype=np.float32).reshape(4, -1) % 13
    [ptx] = agree(text, (wide, *arguments(6)))
    assert ".local" not in ptx


def test_a_barrier_at_the_top_still_orders_an_earlier_store():
    top = f"""gpu.barrier
        %other = arith.subi %c1, %t : index
        %theirs = memref.load %spare[%other, %c0] : {TILE}"""
    text = program(top + fill(), before=f"memref.store %one, %spare[%t, %c0] : {TILE}")
    text = text.replace("addf %sum, %sum", "addf %sum, %theirs")
    module, remark = pipelined(text)
    assert remark.data["stages"] == 3
    same_results(text, module, *arguments(10))


@pytest.mark.parametrize(("column", "stages"), [("%c0", 3), ("%j", 1)])
def test_a_loop_that_runs_again_may_read_what_it_stored_before(column, stages):
    filling = f"""%s = memref.load %x[%i, %t] : memref<?x4xf32>
        memref.store %s, %tile[%t, {column}] : {TILE}"""
    outer = "%last = scf.for %j = %c0 to %c2 step %c1 iter_args(%unused = %zero) -> f32 {"
    text = program(filling, before=outer, after="scf.yield %total : f32 }")
    text = text.replace("store %total", "store %last").replace(
        f"%all = vector.transfer_read %tile[%c0, %c0], %zero : {TILE},",
        f"%e = memref.load %tile[%t, %c0] : {TILE}\n %all = vector.broadcast %e : f32 to",
    )
    module, remark = pipelined(text)
    assert remark.data["stages"] == stages
    same_results(text, module, *arguments(10))


STOPPED = {
    "may change the memory": program(fill(), "memref.store %one, %y[%i, %t] : memref<?x4xf32>"),
    "outside the loop": program(fill(), after=f"%late = memref.load %tile[%t, %t] : {TILE}"),
    "other elements": program(fill(column="%i")),
    "after the barrier": program(f"%old = memref.load %tile[%t, %t] : {TILE}" + fill()),
    "uses a tile": program(fill() + "\ngpu.barrier" + fill("%w")),
    "in order with the loads": program('cf.assert %ok, "odd"' + fill()),
}


@pytest.mark.parametrize("reason", STOPPED)
def test_loops_that_stay_as_they_are(reason):
    module, remark = pipelined(STOPPED[reason])
    assert reason in remark.message
    module.find(scf.For)[0].attributes.clear()
    assert str(module) == str(parse_text(STOPPED[reason]))
