"""Steps that load, store and compute within one thread."""

from generated.loops.program import ROW, TENSOR, THREADS, WIDTH, step

EXACT = "memref<?xi32, strided<[1], offset: ?>>"
_DOT = """{indexing_maps = [affine_map<(k) -> (k)>, affine_map<(k) -> (k)>, affine_map<(k) -> ()>],
    iterator_types = ["reduction"]}"""
HELPERS = f"""
    func.func private @swap(%row: {ROW}, %at: index, %new: i32) -> i32 {{
      %old = memref.load %row[%at] : {ROW}
      memref.store %new, %row[%at] : {ROW}
      return %old : i32
    }}"""


def is_on_the_host(p):
    return "%thread" not in p.scope.indices


def _source(p):
    return p.recent(p.scope.inputs if p.rng.random() < 0.6 else p.scope.owned)


def reduce(p, vector, lanes):
    type = f"vector<{lanes}xi32>"
    if p.rng.random() < 0.5:
        operands = f"{vector}, {vector}, {p.scalar()}"
        p.keep(p.emit(f"vector.contract {_DOT} {operands} : {type}, {type} into i32"))
    else:
        p.keep(p.emit(f"vector.reduction <add>, {vector} : {type} into i32"))


def read(p, lanes):
    """A vector, whose first element is aligned if it is marked so."""
    type, source, kind = f"vector<{lanes}xi32>", _source(p), p.rng.randrange(6)
    start = p.apply("muli", p.index(WIDTH // lanes), p.number(lanes))
    if kind == 0:
        return p.emit(f"vector.load {source}[{start}] {{terrace.aligned}} : {ROW}, {type}")
    operands = p.number(p.rng.choice([0, 0, 0, 9]), "i32")
    if kind in (1, 2):
        operands += ", " + p.emit(f"vector.broadcast {p.condition()} : i1 to vector<{lanes}xi1>")
    elif kind == 3:
        operands += ", " + p.emit(f"vector.create_mask {p.index()} : vector<{lanes}xi1>")
    marks = "{in_bounds = [true], terrace.aligned}"
    if p.rng.random() < 0.2:  # It may run past the row's end.
        start, marks = p.index(), ""
    return p.emit(f"vector.transfer_read {source}[{start}], {operands} {marks} : {ROW}, {type}")


def element(p):
    if p.scope.exact and p.rng.random() < 0.5:  # A trip too many is out of bounds.
        view, trip = p.recent(p.scope.exact)
        return p.emit(f"memref.load {view}[{trip}] : {EXACT}")
    return p.emit(f"memref.load {_source(p)}[{p.index()}] : {ROW}")


@step(5)
def load(p):
    p.keep(element(p))


@step(3)
def load_vector(p):
    lanes = p.rng.choice([1, 2, 4])
    reduce(p, read(p, lanes), lanes)


@step(1, when=is_on_the_host)
def extract(p):
    place = f"{p.index(THREADS)}, {p.index()}"
    tensor = p.recent(p.scope.tensors)
    p.keep(p.emit(f"tensor.extract {tensor}[{place}] : {TENSOR}"))
    if p.rng.random() < 0.5:
        scalar = p.rng.choice(p.scope.scalars)
        p.scope.tensors.append(p.emit(f"tensor.insert {scalar} into {tensor}[{place}] : {TENSOR}"))


@step(0.5, when=is_on_the_host)
def pass_through_the_heap(p):
    cell = p.emit("memref.alloc() : memref<i32>", "own")
    p.add(f"memref.store {p.scalar()}, {cell}[] : memref<i32>")
    p.keep(p.emit(f"memref.load {cell}[] : memref<i32>"))
    p.add(f"memref.dealloc {cell} : memref<i32>")


@step(2)
def compute(p):
    p.keep(p.apply(p.rng.choice(["addi", "subi", "muli", "xori"]), p.scalar(), p.scalar(), "i32"))


@step(0.7)
def divide(p):
    """By an odd number, though what stands in for it after the last trip may be 0."""
    odd = p.apply("ori", p.scalar(), p.number(1, "i32"), "i32")
    p.keep(p.apply(p.rng.choice(["divui", "remui"]), p.scalar(), odd, "i32"))


@step(2)
def address(p):
    if p.rng.random() < 0.5:
        index = p.cast(p.scalar(), "i32", "index")
    else:
        index = p.apply(p.rng.choice(["addi", "muli"]), p.index(), p.index())
    p.scope.indices.append(p.apply("remui", index, p.number(WIDTH)))


@step(0.7)
def choose_buffer(p):
    kind, rows = p.rng.choice([("input", p.scope.inputs), ("own", p.scope.owned)])
    x, y = p.rng.sample(rows, 2)
    rows.append(p.emit(f"arith.select {p.condition()}, {x}, {y} : {ROW}", kind))


@step(0.7)
def store_through_a_view(p):
    one = "memref<1xi32, strided<[1], offset: ?>>"
    view = f"memref.subview {p.recent(p.scope.owned)}[{p.index()}] [1] [1] : {ROW} to {one}"
    place = f"{p.emit(view, 'own')}[{p.number(0)}] : {one}"
    p.keep(p.emit(f"memref.load {place}"))
    if p.rng.random() < 0.5:
        p.add(f"memref.store {p.rng.choice(p.scope.scalars)}, {place}")


@step(2)
def store(p):
    row, value = p.recent(p.scope.owned), p.scalar()
    match p.rng.randrange(10):
        case 0:
            p.add(f"linalg.fill ins({value} : i32) outs({row} : {ROW})")
        case 1:
            p.add(f"memref.copy {p.recent(p.scope.inputs)}, {row} : {ROW} to {ROW}")
        case 2:
            p.keep(
                p.emit(f"memref.atomic_rmw addi {value}, {row}[{p.index()}] : (i32, {ROW}) -> i32")
            )
        case 3:
            p.keep(
                p.emit(f"func.call @swap({row}, {p.index()}, {value}) : ({ROW}, index, i32) -> i32")
            )
        case 4:
            pair = p.emit(f"vector.broadcast {value} : i32 to vector<2xi32>")
            p.add(f"vector.transfer_write {pair}, {row}[{p.index()}] : vector<2xi32>, {ROW}")
        case _:
            p.add(f"memref.store {value}, {row}[{p.index()}] : {ROW}")


@step(0.3, when=lambda p: p.scope.exact)
def check(p):
    """It holds on every trip that exists."""
    view, trip = p.recent(p.scope.exact)
    trips = p.emit(f"memref.dim {view}, {p.number(0)} : {EXACT}")
    p.add(f'cf.assert {p.apply("cmpi ult,", trip, trips)}, "no such trip"')
