"""Launches become kernels, each in a module that holds all that it needs.

    func.func @f(%x) { gpu.launch ... { call @g(%x) } }

    func.func @f(%x) { gpu.launch_func @f_kernel::@f_kernel ... args(%x) }
    gpu.module @f_kernel { gpu.func @f_kernel(%x) kernel { call @g(%x) }  func.func @g ... }

Kernels and their modules get the names that upstream gives them.
"""

import re
from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

from terrace.analysis.provenance import Provenance
from terrace.analysis.reach import Reach
from terrace.dialects import arith, builtin, func, gpu, memref
from terrace.errors import InputError, Location, Note, Remark, UnsupportedError
from terrace.ir import AnyValue, Block, Builder, Operation, Region
from terrace.ir.attributes import UNIT, IntegerAttr
from terrace.ir.pipeline import Context, NoOptions, define_pass
from terrace.ir.symbols import SymbolTable
from terrace.ir.types import BufferType, FunctionType, MemRefType, element_type
from terrace.transforms.kernel_modules import KernelModule, mutable_globals
from terrace.transforms.sink import describe

_COORDINATES = "block_id", "thread_id", "grid_dim", "block_dim"
_CLUSTER_COORDINATES = "cluster_id", "cluster_dim"
_SOURCE_OP = re.compile(r'(?:%[^=\n]{0,200}=\s*)?"?([\w.]+)')


class Outlined(NamedTuple):
    kernel: gpu.Func
    """Detached: it belongs to no module yet."""
    arguments: list[AnyValue]
    """The host's value for each of the kernel's arguments."""


def outline_launch(launch: gpu.Launch, name: str, first: Sequence[AnyValue] = ()) -> Outlined:
    """Make a kernel of a copy of the launch's body, and change nothing.

    Its arguments are `first`, in that order and used or not, then the other captured values.
    """
    if outer := launch.enclosing(gpu.Launch):
        _refuse_nesting(outer, [launch])
    _refuse_nesting(launch, launch.find(gpu.Launching)[1:])
    if inner := next((value for value in first if launch.defines(value)), None):
        raise launch.error(
            f"defines {describe(inner)} itself, so that cannot be an argument of its kernel",
            fix="list only values that the host has",
            kind=InputError,
        )
    arguments = [*first, *(value for value in launch.captures() if value not in first)]
    kernel = _kernel(launch, name, arguments)
    _annotate(kernel, arguments, Provenance(launch))
    return Outlined(kernel, arguments)


@define_pass("gpu-kernel-outlining")
def outline_kernels(module: Operation, options: NoOptions, context: Context) -> None:
    """Replace each launch by a `gpu.launch_func` of a kernel in a `gpu.module` of its own."""
    for parent in module.find(builtin.Module):
        _Outliner(parent, context).run()


class _Outliner:
    """Outlines the launches in the functions of one module."""

    def __init__(self, module: builtin.Module, context: Context) -> None:
        self.module, self.context = module, context
        self.symbols = SymbolTable(module)
        self.reach = Reach(self.symbols)
        self.provenance = Provenance(module, context.entry)
        self.homes: dict[str, KernelModule] = {}
        self.suffixes = count()  # One for all names, as upstream's is.

    def run(self) -> None:
        functions = [op for op in self.symbols.block if isinstance(op, func.FunctionLike)]
        launches = {function: function.find(gpu.Launch) for function in functions}
        for launch in (launch for found in launches.values() for launch in found):
            # mlir-opt 22 outlines a launch that stands right in another, and so do we in its
            # place. Nothing can run the result, so that is an error if we compile a program.
            refused = gpu.Launching if self.context.entry else gpu.LaunchFunc
            _refuse_nesting(launch, [op for op in launch.find(refused) if op is not launch])
            for callee in self.reach.functions([launch]):
                _refuse_nesting(launch, callee.find(gpu.Launching))
        for function, found in launches.items():
            following = function.next
            for number, launch in _inner_first(found):
                self._outline(launch, function.sym_name, number, following)
                self.module.attributes["gpu.container_module"] = UNIT

    def _outline(
        self, launch: gpu.Launch, function: str, number: int, following: Operation | None
    ) -> None:
        b = Builder.before(launch)
        shared = mutable_globals(self.reach, launch)
        arguments = launch.captures()
        arguments += (b.add(memref.GetGlobal(g.sym_name, g.type)).result for g in shared)
        name = launch.properties.get("function", f"{function}_kernel")
        kernel = _kernel(launch, name, arguments)
        _annotate(kernel, arguments, self.provenance)
        home = self._home(launch, name, following)
        home.add(kernel, shared)

        call = gpu.LaunchFunc.create(
            [*launch.operands, *arguments],
            [*launch.segments, len(arguments), 0],
            [value.type for value in launch.values],
            {"kernel": (home.op.sym_name, kernel.sym_name)},
        )
        launch.replace(b.add(call).values)
        place = {"function": function, "launch": number}
        self.context.remarks.append(_remark(call, kernel, place))

    def _home(self, launch: gpu.Launch, name: str, following: Operation | None) -> KernelModule:
        """The module that the launch asks for, or else a new one."""
        wanted: str = launch.properties.get("module", name)
        existing = self.symbols.lookup(wanted)
        if "module" in launch.properties and isinstance(existing, gpu.Module):
            if wanted not in self.homes:
                self.homes[wanted] = KernelModule(existing, self.reach)
            return self.homes[wanted]
        name = wanted
        while self.symbols.lookup(name):
            name = f"{wanted}_{next(self.suffixes)}"
        module = self.symbols.insert(gpu.Module(name, Region(Block())), following)
        module.location = launch.location
        self.homes[name] = KernelModule(module, self.reach)
        return self.homes[name]


def _inner_first(launches: Sequence[gpu.Launch]) -> list[tuple[int, gpu.Launch]]:
    """Number the launches of a function as they begin, and list them as they end."""

    def end(entry: tuple[int, gpu.Launch]) -> tuple[int, int]:
        number, launch = entry
        return number + len(launch.find(gpu.Launch)), -number

    return sorted(enumerate(launches), key=end)


def _refuse_nesting(outer: gpu.Launch, nested: Sequence[gpu.Launching]) -> None:
    for inner in nested:
        raise inner.error(
            "runs inside another launch, but a kernel cannot start a kernel",
            note=Note(outer.location, "this is the outer launch"),
            fix="make the inner launch a loop, or start both from the host",
            kind=UnsupportedError,
        )


def _kernel(launch: gpu.Launch, name: str, arguments: Sequence[AnyValue]) -> gpu.Func:
    inputs = Block(value.type for value in arguments)
    # Reversed, so that a value that is listed twice is read from its first place.
    mapping = dict(zip(reversed(arguments), reversed(inputs.arguments), strict=True))
    body = launch.body.clone(mapping)
    entry = body.entry
    kinds = _COORDINATES + (_CLUSTER_COORDINATES if launch.cluster_x else ())
    b = Builder(entry, entry.first, launch.location)
    for position, argument in enumerate(entry.arguments[: 3 * len(kinds)]):
        if argument.uses:
            kind = gpu.dialect.ops[f"gpu.{kinds[position // 3]}"]
            assert issubclass(kind, gpu.Coordinate)
            argument.replace_uses(b.add(kind("xyz"[position % 3])).result)
    for _ in range(3 * len(kinds)):
        entry.erase_argument(0)
    for position, (value, stand_in) in enumerate(zip(arguments, inputs.arguments, strict=True)):
        argument = entry.add_argument(value.type, position)
        argument.name = value.name
        stand_in.replace_uses(argument)
    for block in body.blocks:
        if isinstance(end := block.last, gpu.Terminator):
            Builder.before(end).add(gpu.Return())
            end.erase()

    kernel = gpu.Func(name, FunctionType(tuple(value.type for value in arguments), ()), body)
    kernel.location = launch.location
    kernel.attributes["gpu.kernel"] = UNIT
    kernel.workgroup_attributions = launch.workgroup_attributions
    kernel.known_grid_size = _known(launch.grid_x, launch.grid_y, launch.grid_z)
    kernel.known_block_size = _known(launch.block_x, launch.block_y, launch.block_z)
    return kernel


def _known(*sizes: AnyValue) -> tuple[int, ...] | None:
    known = tuple(n for size in sizes if (n := arith.constant_int(size)) and 0 < n < 2**31)
    return known if len(known) == len(sizes) else None


def _annotate(kernel: gpu.Func, arguments: Sequence[AnyValue], provenance: Provenance) -> None:
    """Write down what the host knows of each buffer, since the kernel is compiled alone."""
    buffers = {i: value for i, value in enumerate(arguments) if isinstance(value.type, BufferType)}
    # A buffer that is loaded from memory may be any of the others.
    indirect = any(isinstance(element_type(v.type), BufferType) for v in buffers.values())
    for position, buffer in buffers.items():
        if not isinstance(buffer.type, MemRefType):
            continue
        if (alignment := provenance.alignment(buffer) or 1) > 1:
            kernel.set_argument_attribute(position, "llvm.align", IntegerAttr(alignment))
        others = [other for i, other in buffers.items() if i != position]
        apart = all(provenance.independent(buffer, other) for other in others)
        if others and apart and not indirect:
            kernel.set_argument_attribute(position, "llvm.noalias", UNIT)


def _remark(call: gpu.LaunchFunc, kernel: gpu.Func, place: dict[str, str | int]) -> Remark:
    places = {op.location for op in kernel.walk() if not isinstance(op, arith.Constant)}
    sources = sorted((p for p in places if p.source), key=lambda p: (p.offset, _source_op(p)))
    notes = tuple(Note(location, _source_op(location)) for location in sources)
    arguments = [
        {
            "value": describe(value),
            "type": str(value.type),
            "noalias": kernel.argument_attribute(position, "llvm.noalias") is not None,
        }
        for position, value in enumerate(call.kernel_operands)
    ]
    data = {
        **place,
        "module": call.kernel[0],
        "kernel": call.kernel[1],
        "ops": [note.message for note in notes],
        "arguments": arguments,
        "grid": [arith.constant_int(size) for size in (call.grid_x, call.grid_y, call.grid_z)],
    }
    listed = ", ".join(f"{argument['value']} : {argument['type']}" for argument in arguments)
    message = f"kernel @{call.kernel[0]} takes {listed or 'no arguments'}"
    return Remark("kernel", call.location, message, notes, data=data)


def _source_op(location: Location) -> str:
    """The name of the op that the user wrote here, which passes have since replaced."""
    found = location.source and _SOURCE_OP.match(location.source.text, location.offset)
    return found[1] if found else "an op"
