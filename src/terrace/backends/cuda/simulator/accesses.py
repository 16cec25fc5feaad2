"""Rules for loads, stores, atomics and asynchronous copies."""

from collections.abc import Callable

import numpy as np

from terrace.backends.cuda.simulator.arithmetic import flushed
from terrace.backends.cuda.simulator.decoding import TYPES, Decoder, DType, Run, rule
from terrace.backends.cuda.simulator.hazards import Access, Agent, Array
from terrace.backends.cuda.simulator.lanes import WINDOWS, Copy, Lanes
from terrace.backends.cuda.simulator.memory import WORDS

_CACHE_HINTS = ("nc", "ca", "cg", "cs", "lu", "cv", "wb", "wt", "L2::64B", "L2::128B", "L2::256B")
_EVICTIONS = ("L1::evict_first", "L1::evict_last", "L1::evict_normal", "L1::no_allocate")


def space_of(d: Decoder) -> str | None:
    space = d.take(*WINDOWS, "shared::cta", "shared::cluster")
    return {"shared::cta": "shared", "shared::cluster": "cluster"}.get(space or "", space)


def _shape(d: Decoder) -> tuple[DType, int]:
    """The type and the number of elements of a load or a store."""
    while d.take(*_CACHE_HINTS, *_EVICTIONS):
        pass
    dtype, count = d.type(), int((d.take("v2", "v4") or "v1")[1])
    if dtype.itemsize * count not in WORDS:
        raise d.unknown()
    return dtype, count


def gather(lanes: Lanes, space: str | None, access: Access, watched: bool = True) -> Array:
    """The word at each of an access's addresses."""
    values = np.empty(access.lanes.size, WORDS[access.width])
    for piece, part, chosen in lanes.split(space, access):
        loaded = piece.load(part) if watched else piece.peek(part)
        if chosen is None:
            return loaded
        values[chosen] = loaded
    return values


def scatter(
    lanes: Lanes, space: str | None, access: Access, words: Array, watched: bool = True
) -> None:
    for piece, part, chosen in lanes.split(space, access):
        (piece.store if watched else piece.poke)(part, words if chosen is None else words[chosen])


@rule("ld")
def load(d: Decoder) -> Run:
    space, watched, (dtype, count) = space_of(d), not d.take("volatile"), _shape(d)
    targets, source = d.operands(2)
    writes = [d.writer(name, dtype, wider=True) for name in d.elements(targets, count)]
    if space == "param" and d.register(name := source.strip("[]").removesuffix("+0")):
        returned = d.reader(name, dtype)
        return lambda lanes: writes[0](lanes, returned(lanes))
    address, width = d.address(source), dtype.itemsize * count

    def run(lanes: Lanes) -> None:
        if space == "param":
            values = np.frombuffer(lanes.launch.parameters, dtype, count, address(lanes)[0])[None]
        else:
            words = gather(lanes, space, lanes.access(address(lanes), width, lanes.active), watched)
            values = lanes.spread(words, lanes.active).view(dtype).reshape(-1, count)
        for write, column in zip(writes, values.T, strict=True):
            write(lanes, column)

    return run


@rule("st")
def store(d: Decoder) -> Run:
    space, watched, (dtype, count) = space_of(d), not d.take("volatile"), _shape(d)
    target, sources = d.operands(2)
    reads = [d.reader(name, dtype, wider=True) for name in d.elements(sources, count)]
    if space == "param":
        passed = d.writer(target.strip("[]").removesuffix("+0"), dtype)
        return lambda lanes: passed(lanes, reads[0](lanes))
    address, width = d.address(target), dtype.itemsize * count

    def run(lanes: Lanes) -> None:
        active = lanes.active
        values = np.empty((active.size, count), dtype)
        for column, read in enumerate(reads):
            values[:, column] = lanes.pick(read(lanes), active)
        words = values.reshape(-1).view(WORDS[width])
        scatter(lanes, space, lanes.access(address(lanes), width, active), words, watched)

    return run


@rule("cvta")
def convert_address(d: Decoder) -> Run:
    window = np.uint64(WINDOWS[d.need(*WINDOWS)])
    shift, dtype = np.subtract if d.take("to") else np.add, TYPES[d.need("u64")]

    def moved(address: Array) -> Array:
        return shift(address, window)

    return d.compute(moved, dtype, [dtype])


_UPDATES: dict[str, Callable[[Array, Array], Array]] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "exch": lambda _, new: new,
}


def _in_turn(
    words: Array, index: Array, update: Callable[[Array, Array], Array], operand: Array
) -> Array:
    """Update words, a lane at a time where lanes share one. Gives what each lane found."""
    found, order = np.empty_like(operand), np.argsort(index, kind="stable")
    ranks = np.arange(index.size) - np.searchsorted(index[order], index[order])
    turns = np.split(order[np.argsort(ranks, kind="stable")], np.bincount(ranks).cumsum()[:-1])
    for turn in turns:
        found[turn] = words[index[turn]]
        words[index[turn]] = update(found[turn], operand[turn])
    return found


def _compare_and_swap(words: Array, index: Array, expected: Array, new: Array) -> Array:
    found, left = np.empty_like(new), np.arange(index.size)
    while left.size:
        found[left] = words[index[left]]
        left = left[(found[left] == expected[left]) & (found[left] != new[left])]
        winners = np.unique(index[left], return_index=True)[1]
        words[index[left[winners]]] = new[left[winners]]
        left = np.delete(left, winners)
    return found


@rule("atom", "red")
def atomic(d: Decoder) -> Run:
    while d.take("relaxed", "acquire", "release", "acq_rel", "cta", "gpu", "sys", "noftz"):
        pass
    space, kind, dtype = space_of(d), d.need(*_UPDATES, "cas"), d.type()
    operands = d.operands((d.name == "atom") + 2 + (kind == "cas"))
    target, source, *values = operands if d.name == "atom" else ["_", *operands]
    write, address = d.writer(target, dtype), d.address(source)
    reads = [d.reader(each, dtype) for each in values]
    flushes = dtype == np.float32 and kind == "add" and space != "shared"

    def update(old: Array, operand: Array) -> Array:
        return flushed(flushed(old) + flushed(operand)) if flushes else _UPDATES[kind](old, operand)

    def run(lanes: Lanes) -> None:
        active = lanes.active
        access = lanes.access(address(lanes), dtype.itemsize, active)
        found = np.empty(active.size, dtype)
        for piece, part, chosen in lanes.split(space, access):
            words, index = piece.words(part)
            given = [lanes.pick(read(lanes), part.lanes) for read in reads]
            found[slice(None) if chosen is None else chosen] = (
                _compare_and_swap(words.view(dtype), index, *given)
                if kind == "cas"
                else _in_turn(words.view(dtype), index, update, *given)
            )
        write(lanes, lanes.spread(found, active))

    return run


@rule("cp")
def asynchronous(d: Decoder) -> Run:
    d.need("async")
    if d.take("commit_group"):
        return _commit
    if d.take("wait_all"):
        return lambda lanes: _wait(lanes, -1)
    if d.take("wait_group"):
        pending = d.number(d.operands(1)[0])
        return lambda lanes: _wait(lanes, pending)
    return _copy(d)


def _copy(d: Decoder) -> Run:
    sizes = (16,) if d.need("ca", "cg") == "cg" else (4, 8, 16)
    d.need("shared", "shared::cta")
    d.need("global")
    d.take(*_CACHE_HINTS)
    operands = d.operands(3, 4)
    if (width := d.number(operands[2])) not in sizes:
        raise d.invalid(f"it cannot copy {width} bytes")
    target, source = d.address(operands[0]), d.address(operands[1])
    read_size = d.reader(operands[-1], TYPES["u32"])

    def run(lanes: Lanes) -> None:
        active = lanes.active
        access = lanes.within("shared", lanes.access(target(lanes), width, active))[1]
        size, addresses = lanes.pick(read_size(lanes), active), source(lanes)
        access.refuse(size > width, "bounds", f"reads more than the {width} bytes that it writes")
        values = np.zeros(active.size, WORDS[width])  # What is not read is filled with zeros.
        if (whole := size == width).any():
            values[whole] = gather(lanes, "global", lanes.access(addresses, width, active[whole]))
        if (partial := ~whole & (size > 0)).any():
            lanes.access(addresses, width, active[partial])
            for byte in range(int(size[partial].max())):
                chosen = partial & (size > byte)
                part = lanes.access(addresses + byte, 1, active[chosen])
                values.view(np.uint8)[byte::width][chosen] = gather(lanes, "global", part)
        lanes.shared.history.start_copy(access)
        lanes.copies.append(Copy(access, values, lanes.committed[active]))

    return run


def _commit(lanes: Lanes) -> None:
    lanes.committed += lanes.running


def _wait(lanes: Lanes, pending: int) -> None:
    """Finish the running threads' copies, but for the latest groups. None finishes sooner."""
    finish_copies(lanes, np.where(lanes.running, lanes.committed - pending, 0))


def finish_copies(lanes: Lanes, limits: Array, agent: Agent | None = None) -> None:
    """Finish each lane's groups whose numbers are below its limit."""
    left: list[Copy] = []
    for copy in lanes.copies:
        done = copy.groups < limits[copy.access.lanes]
        if done.any():
            access = copy.access.only(done)
            access = access._replace(stamps=lanes.stamps[access.lanes], agent=agent)
            lanes.shared.history.settle(access)
            lanes.shared.poke(access, copy.values[done])
        if not done.all():
            left.append(Copy(copy.access.only(~done), copy.values[~done], copy.groups[~done]))
    lanes.copies = left
