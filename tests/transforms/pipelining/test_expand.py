"""Given schedules: generated loops keep their results, and broken schedules are refused."""

import random

import numpy as np
import pytest
from filechecked import filecheck, same_results, transformed

import terrace
from terrace import limits
from terrace.dialects import scf
from terrace.ir.pipeline import Step
from terrace.ir.syntax import parse_text
from terrace.transforms.pipelining.given import Options, expand_given_schedules
from terrace.transforms.pipelining.schedule import Schedule, body_ops


def at(stage, order):
    return f"{{__test_pipelining_stage__ = {stage}, __test_pipelining_op_order__ = {order}}}"


def expanded(text, peel=True, annotate=False):
    return transformed(text, Step(expand_given_schedules, Options(annotate, not peel)))


def random_loop(rng, bounds, unsigned):
    """Loads and stores go to the trip's own element, so a trip too many is out of bounds."""
    carried = [f"%a{i}" for i in range(rng.randint(1, 4))]
    values, ops = [*carried, "%i", "%outer"], [("%next = arith.addi %at, %c1 @ : index", ["%at"])]
    for n in range(rng.randint(2, 8)):
        x, y, name = rng.choice(values), rng.choice(values), f"%v{n}"
        branch = f"{{\n %s{n} = arith.subi {x}, {y} : i8\n scf.yield %s{n} : i8\n}}"
        ops.append(
            rng.choice(
                [
                    (f"{name} = memref.load %in[%at] @ : memref<?xi8>", ["%at"]),
                    (f"{name} = arith.addi {x}, {y} @ : i8", [x, y]),
                    (f"{name} = arith.muli {x}, {y} @ : i8", [x, y]),
                    (f"{name} = arith.remsi {x}, %outer @ : i8", [x]),
                    (f"{name} = scf.execute_region -> i8 {branch} @", [x, y]),
                ]
            )
        )
        values.append(name)
    ops.append((f"memref.store {values[-1]}, %out[%at] @ : memref<?xi8>", [values[-1], "%at"]))
    yields = {"%at": "%next"} | {name: rng.choice(values) for name in carried}
    makers = {text.split()[0]: n for n, (text, _) in enumerate(ops)}
    edges = []
    for n, (_, used) in enumerate(ops):
        for value in used:
            distance = 0
            while value in yields and distance < 9:
                value, distance = yields[value], distance + 1
            edges += [(makers[value], n, distance)] if value in makers else []
    stages, order = [rng.randint(0, 3) for _ in ops], rng.sample(range(len(ops)), len(ops))
    for _ in range(30):  # Delay whatever is too early. Round a cycle that never ends.
        late = [(a, b) for a, b, d in edges if (stages[a] - d, order[a]) > (stages[b], order[b])]
        if not late:
            break
        stages[late[0][1]] += 1
    else:
        return random_loop(rng, bounds, unsigned)
    body = "\n".join(text.replace("@", at(stages[n], order[n])) for n, (text, _) in enumerate(ops))
    types = ", ".join(["index", *["i8"] * len(carried)])
    inits = ", ".join(["%at = %c0", *(f"{a} = %k{i}" for i, a in enumerate(carried))])
    constants = [f"%k{i} = arith.constant {3 + i} : i8" for i in range(4)]
    constants += [f"%s{name} = arith.constant {number} : i8" for name, number in bounds.items()]
    lower, upper, step = (f"%s{n}" if n in bounds else f"%{n}" for n in ("lb", "ub", "step"))
    return f"""
    func.func @main(%in: memref<?xi8>, %out: memref<?xi8>, %lb: i8, %ub: i8, %step: i8)
        -> ({types}) {{
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %outer = arith.constant 11 : i8
      {" ".join(constants)}
      %r:{len(yields)} = scf.for {"unsigned" * unsigned} %i = {lower} to {upper} step {step}
          iter_args({inits}) -> ({types}) : i8 {{
        {body}
        scf.yield {", ".join(yields.values())} : {types}
      }} {{__test_pipelining_loop__}}
      return {", ".join(f"%r#{i}" for i in range(len(yields)))} : {types}
    }}"""


@pytest.mark.parametrize("seed", range(80))
def test_generated_loop_keeps_its_results(seed):
    rng = random.Random(seed)
    unsigned, step, trips = seed % 5 == 0, rng.choice([1, 2, 7, 25]), rng.randint(0, 9)
    least = 0 if unsigned else -128
    lower = least + rng.choice([0, rng.randint(0, 255 - trips * step), 255 - trips * step])
    upper = lower + trips * step - rng.randrange(step) if trips else rng.randint(least, lower)
    numbers = {"lb": lower, "ub": upper, "step": step}
    numbers = {name: (number + 128) % 256 - 128 for name, number in numbers.items()}
    text = random_loop(rng, {k: v for k, v in numbers.items() if rng.random() < 0.6}, unsigned)
    data = np.random.default_rng(seed).integers(-99, 99, trips, np.int8)
    for peel in True, False:
        module = expanded(text, peel)
        assert "__test_pipelining" not in str(module)
        same_results(text, module, data, np.zeros_like(data), *map(np.int8, numbers.values()))


def loop(body, upper="%n", step="%c1"):
    return f"""
    func.func @main(%x: memref<?xf32>, %y: memref<?xf32>, %n: index) {{
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %c9 = arith.constant 9 : index
      scf.for %i = %c0 to {upper} step {step} {{
        {body}
      }} {{__test_pipelining_loop__}}
      return
    }}"""


def copy(load, store):
    return f"""%v = memref.load %x[%i] {load} : memref<?xf32>
               memref.store %v, %y[%i] {store} : memref<?xf32>"""


def test_parts_are_annotated():
    module = expanded(loop(copy(at(0, 1), at(1, 0)), "%c9"), annotate=True)
    checks = """
    // CHECK-NOT: scf.if
    // CHECK: memref.load {{.*}}"prologue"
    // CHECK: scf.for
    // CHECK: memref.store {{.*}}"kernel"
    // CHECK: memref.load {{.*}}"kernel"
    // CHECK: scf.yield
    // CHECK: memref.store {{.*}}"epilogue"
    """
    filecheck(str(module), checks)


def test_a_schedule_prints():
    [found] = parse_text(loop(copy("", ""))).find(scf.For)
    schedule = Schedule(found, dict(zip(body_ops(found), (0, 2), strict=True)))
    assert str(schedule) == "stage 0: %v = memref.load\nstage 2: memref.store"


@pytest.mark.parametrize("peel", [True, False])
@pytest.mark.parametrize("trips", [0, 1, 4])
def test_a_view_crosses_stages(peel, trips):
    view = "memref<1xf32, strided<[1], offset: ?>>"
    text = loop(f"""%w = memref.subview %y[%i] [1] [1] {at(0, 0)} : memref<?xf32> to {view}
                    %v = memref.load %x[%i] {at(0, 1)} : memref<?xf32>
                    memref.store %v, %w[%c0] {at(2, 2)} : {view}""")
    x = np.arange(1, trips + 1, dtype=np.float32)
    same_results(text, expanded(text, peel), x, np.zeros_like(x), trips)


@pytest.mark.parametrize("rows", [2, 2000])
def test_a_view_for_no_trip_passes_the_checks_at_run_time(rows):
    whole, view = (
        f"memref<{rows}x?xf32, strided<[4, 1]>>",
        f"memref<{rows}xf32, strided<[4], offset: ?>>",
    )
    text = loop(f"""%w = memref.subview %x[0, %i] [{rows}, 1] [1, 1] {at(0, 0)} : {whole} to {view}
                    %v = memref.load %w[%c1] {at(1, 1)} : {view}
                    memref.store %v, %y[%i] {at(1, 2)} : memref<?xf32>""")
    text = text.replace("%x: memref<?xf32>", f"%x: {whole}")
    program = terrace.compile(expanded(text, peel=False), threads=1)
    program(np.arange(4 * rows, dtype=np.float32).reshape(rows, 4), y := np.zeros(4, np.float32), 4)
    assert y.tolist() == [4, 5, 6, 7]


def through_the_stack(stage):
    return f"""%s = memref.alloca() {at(0, 0)} : memref<1xf32>
               %w = memref.cast %s {at(0, 1)} : memref<1xf32> to memref<?xf32>
               %v = memref.load %x[%i] {at(0, 2)} : memref<?xf32>
               memref.store %v, %w[%c0] {at(0, 3)} : memref<?xf32>
               %u = memref.load %w[%c0] {at(stage, 4)} : memref<?xf32>
               memref.store %u, %y[%i] {at(1, 5)} : memref<?xf32>"""


def test_stack_memory_may_serve_one_stage():
    text, x = loop(through_the_stack(0)), np.arange(5, dtype=np.float32)
    same_results(text, expanded(text), x, -x, 5)


def shift(load_stage, store_stage):
    """Each trip loads what the one before stored."""
    return f"""%j = arith.addi %i, %c1 {at(0, 0)} : index
               %v = memref.load %x[%i] {at(load_stage, 1)} : memref<?xf32>
               memref.store %v, %x[%j] {at(store_stage, 2)} : memref<?xf32>"""


def test_a_dependence_through_memory_that_is_kept():
    text, x = loop(shift(1, 1)), np.arange(5, dtype=np.float32)
    same_results(text, expanded(text), x, x, 4)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (loop(copy(at(1, 0), at(0, 1))), "scheduled before its operands"),
        (loop(copy(at(1, 1), at(1, 0))), "scheduled before its operands"),
        (loop(shift(0, 1)), "before an access to the same memory"),
        (loop(through_the_stack(1)), "stack memory that is gone"),
        (loop(copy(at(0, 0), "")), "not assigned a pipeline stage"),
        (loop(copy(at(0, 0), at(1, 0))), "order 0 of another op"),
        (loop(copy(at(0, 0), at(-1, 1))), "invalid pipeline stage"),
        (loop(copy(at(0, 0), at(1, 1)), step="%c0"), "step"),
    ],
)
def test_refusals(text, message):
    with pytest.raises(terrace.Error, match=message) as caught:
        expanded(text)
    assert caught.value.location.source


def test_only_as_much_of_a_deep_nest_is_expanded_as_the_limit_allows(monkeypatch):
    monkeypatch.setattr(limits, "PIPELINED_OPS", 50)
    body = copy(at(0, 0), at(1, 1))
    for depth in range(30):
        inner = f"scf.for %i{depth} = %c0 to %c1 step %c1 {{ {body} }} {at(1, 0)}"
        body = inner[:-1] + ", __test_pipelining_loop__}"
    remarks, text, x = [], loop(body), np.arange(3, dtype=np.float32)
    module = transformed(text, expand_given_schedules, remarks=remarks)
    assert len(remarks) == 28 and "would grow by more than 50 ops" in remarks[0].message
    assert "__test_pipelining" not in str(module)
    same_results(text, module, x, -x, 3)
