"""Launches, whose threads each write their own row of a board, and read any row.

A barrier parts the writes of a board from its reads. There are few others, so that each matters.
"""

from contextlib import contextmanager

from generated.loops import accesses
from generated.loops.program import BUFFER, THREADS, step

_TILE = f"memref<{THREADS}x4xi32, #gpu.address_space<workgroup>>"
_PIECES = [[4], [4], [2, 2], [2, 1, 1], [1, 1, 1, 1]]


@contextmanager
def launch(p):
    with p.region():
        p.tiles = tiles = []
        p.scope.boards.append("%board")
        if p.rng.random() < 0.5:
            _fill(p, _tile(p), made_up=True)
            p.scope.boards.append(tiles[0])
        yield
        p.add("gpu.terminator")
    one, buffers = p.number(1), ", ".join(f"{tile} : {_TILE}" for tile in tiles)
    p.inner = [
        f"gpu.launch blocks(%bx, %by, %bz) in (%gx = {one}, %gy = {one}, %gz = {one})",
        f"threads(%thread, %ty, %tz) in (%sx = {p.number(THREADS)}, %sy = {one}, %sz = {one})",
        f"workgroup({buffers})" if tiles else "",
        p.braced(),
    ]


@contextmanager
def repeatable(p):
    """For regions that run any number of times. Each ends by calling what this gives."""
    allowed = dict(p.pending)
    if _are_together(p) and p.rng.random() < 0.5:
        for board in p.scope.boards:
            allowed.setdefault(board, p.rng.choice(["reading", "writing"]))

    def settle():
        if not p.pending.items() <= allowed.items():
            barrier(p)

    p.pending = dict(allowed)
    yield settle
    p.pending = allowed


def _are_together(p):
    return p.tiles is not None


def _begin(p, board, doing):
    if p.pending.get(board, doing) != doing:
        barrier(p)
    p.pending[board] = doing


def _type(board):
    return BUFFER if board == "%board" else _TILE


def _tile(p):
    p.tiles.append(p.name("board"))
    return p.tiles[-1]


def _read_row(p, board, lanes):
    row = p.apply("remui", p.apply("addi", "%thread", p.index()), p.number(THREADS))
    place, type = f"{board}[{row}, {p.number(0)}]", f"vector<{lanes}xi32>"
    _begin(p, board, "reading")
    if p.rng.random() < 0.7:
        return p.emit(f"vector.load {place} {{terrace.aligned}} : {_type(board)}, {type}")
    return p.emit(f"vector.transfer_read {place}, {p.number(0, 'i32')} : {_type(board)}, {type}")


def _fill(p, tile, made_up=False):
    column = 0
    for lanes in p.rng.choice(_PIECES):
        place, type = f"{tile}[%thread, {p.number(column)}]", f"vector<{lanes}xi32>"
        if made_up:
            value = p.emit(f"arith.constant dense<{column}> : {type}")
        elif p.rng.random() < 0.2:
            value = _read_row(p, p.rng.choice(p.scope.boards), lanes)
        elif lanes == 1 and p.rng.random() < 0.8:
            value, type = accesses.element(p), None
        else:
            value = accesses.read(p, lanes)
        if p.rng.random() < 0.1:
            value = p.apply("addi", value, value, type or "i32")
        _begin(p, tile, "writing")
        if not type:
            p.add(f"memref.store {value}, {place} : {_TILE}")
        elif p.rng.random() < 0.3:
            p.add(f"vector.store {value}, {place} {{terrace.aligned}} : {_TILE}, {type}")
        else:
            marks = "{in_bounds = [true], terrace.aligned}"
            p.add(f"vector.transfer_write {value}, {place} {marks} : {type}, {_TILE}")
        column += lanes


def pass_tiles(p):
    """Fill new tiles, and read them. The rest of the region may use them too."""
    tiles = [_tile(p) for _ in range(p.rng.choice([1, 1, 2]))]
    for tile in tiles:
        _fill(p, tile)
        if p.rng.random() < 0.15:
            column = p.rng.choice([p.number(1), "%thread", p.index(4)])
            p.add(f"memref.store {accesses.element(p)}, {tile}[%thread, {column}] : {_TILE}")
        p.steps(p.rng.choice([0, 0, 0, 1]))
    for tile in tiles:
        read_board(p, tile)
    p.scope.boards += tiles * (p.rng.random() < 0.3)


@step(0.5, when=_are_together)
def barrier(p):
    p.add("gpu.barrier")
    p.pending = {}


@step(2, when=_are_together)
def read_board(p, board=None):
    lanes = p.rng.choice([1, 4, 4])
    accesses.reduce(p, _read_row(p, board or p.recent(p.scope.boards), lanes), lanes)


@step(1.5, when=_are_together)
def write_board(p):
    board = p.recent(p.scope.boards)
    _begin(p, board, "writing")
    p.add(f"memref.store {p.scalar()}, {board}[%thread, {p.index(4)}] : {_type(board)}")
