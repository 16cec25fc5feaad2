"""The memref type of every tensor in a module, found before anything is rewritten.

Types start unknown and only grow more general, along flows, calls and returns, until nothing
changes. So a loop or a private function keeps every stride that all its buffers agree on.
"""

import heapq
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from terrace.dialects import func
from terrace.errors import UnsupportedError
from terrace.ir import AnyValue, Operation, Use
from terrace.ir.affine import Dim
from terrace.ir.attributes import AffineMapAttr, Attribute, StridedLayoutAttr
from terrace.ir.types import (
    BufferType,
    MemRefType,
    RankedTensorType,
    StridedLayout,
    TensorType,
    Type,
)
from terrace.transforms.bufferize import views
from terrace.transforms.bufferize.model import is_tensor, tensors
from terrace.transforms.bufferize.options import Options
from terrace.transforms.bufferize.plan import FunctionPlan, Plan


@dataclass
class Signature:
    """A function's memref types, by position."""

    function: func.Func
    inputs: dict[int, BufferType] = field(default_factory=dict[int, BufferType])
    results: dict[int, BufferType] = field(default_factory=dict[int, BufferType])
    fixed_inputs: set[int] = field(default_factory=set[int])
    fixed_results: bool = False
    dropped: dict[int, int] = field(default_factory=dict[int, int])
    """The results that are left out, each with the argument that it is."""
    calls: list[Operation] = field(default_factory=list[Operation])


def is_internal(function: func.Func, options: Options, entry: str | None) -> bool:
    """Whether all its calls are known to be in sight, so that it may follow what they pass."""
    seen_outside = function.sym_name == entry if entry else function.is_public
    return options.whole_program and not seen_outside and not function.is_external


class Layouts:
    def __init__(
        self, plan: Plan, functions: Mapping[str, func.Func], options: Options, entry: str | None
    ) -> None:
        self.types: dict[AnyValue, BufferType] = {}
        self.required: dict[Use, BufferType] = {}
        """The operands that must be cast, each with its type."""
        self.misfits: set[Use] = set()
        """Operands that the plan keeps in place, but whose layouts call for a copy."""
        self.signatures: dict[str, Signature] = {}
        self._options = options
        self._ops = [(op, each) for each in plan.functions.values() for op in each.body.ops]
        self._index = {op: index for index, (op, _) in enumerate(self._ops)}
        self._pending, self._queued = list(range(len(self._ops))), set(self._index)
        for name, summary in plan.summaries.items():
            self.signatures[name] = signature = self._declare(functions[name], entry)
            if is_internal(functions[name], options, entry):
                same = {i: r.same for i, r in enumerate(summary.results) if not r.reshapes}
                signature.dropped = {i: n for i, n in same.items() if n is not None}
        for op, _ in self._ops:
            if isinstance(op, func.Call) and op.callee in self.signatures:
                self.signatures[op.callee].calls.append(op)
        for each in plan.functions.values():
            self._seed(each)
        self._settle()
        for signature in reversed(self.signatures.values()):  # Callers come first.
            self._complete_inputs(signature)
        for signature in self.signatures.values():
            self._complete_results(signature)

    def space(self, tensor: Type) -> Attribute | None:
        encoded = self._options.use_encoding_for_memory_space
        return tensor.encoding if encoded and isinstance(tensor, RankedTensorType) else None

    def identity(self, tensor: Type) -> BufferType:
        return views.identity(tensor, self.space(tensor))

    def unknown(self, tensor: Type) -> BufferType:
        """For a tensor that comes from an op that is not bufferized."""
        return self._spelled(tensor, self._options.unknown_type_conversion)

    def _spelled(self, tensor: Type, layout: str) -> BufferType:
        make = views.identity if layout == "identity-layout-map" else views.fully_dynamic
        return make(tensor, self.space(tensor))

    def is_settled(self, use: Use) -> bool:
        return use in self._ops[self._index[use.op]][1].settled

    def of(self, use: Use) -> BufferType:
        """The type of the buffer that an op is given for an operand."""
        plan = self._ops[self._index[use.op]][1]
        given = self.of(plan.donors[use]) if use in plan.donors else self.types[use.value]
        if use not in plan.relocations and use not in self.misfits:
            return given
        return views.identity(given, self.required.get(use, given).space)

    # Signatures.

    def _declare(self, function: func.Func, entry: str | None) -> Signature:
        signature, declared = Signature(function), function.function_type
        layout = self._options.function_boundary_type_conversion
        if self._options.whole_program and not function.is_external:
            if is_internal(function, self._options, entry):
                return signature
            layout = "identity-layout-map"
        for index, type in enumerate(declared.inputs):
            if isinstance(type, TensorType):
                buffer = self._spelled(type, layout)
                given = function.argument_attribute(index, "bufferization.buffer_layout")
                if given and isinstance(buffer, MemRefType) and not self._options.whole_program:
                    buffer = replace(buffer, layout=_layout(function, given, buffer.rank))
                signature.inputs[index] = buffer
        signature.fixed_inputs = set(signature.inputs)
        if function.is_external or layout != "infer-layout-map":
            signature.fixed_results = True
            for index, type in enumerate(declared.results):
                if isinstance(type, TensorType):
                    signature.results[index] = self._spelled(type, layout)
        return signature

    def _seed(self, plan: FunctionPlan) -> None:
        body = plan.body
        signature = self._signature_of(body.owner)
        inside = {access.inside for each in body.accesses.values() for access in each}
        for block, *_ in (each for blocks in body.blocks.values() for each in blocks):
            for argument in tensors(block.arguments):
                if signature and block is signature.function.body.entry:
                    if argument.index in signature.inputs:
                        self._set(argument, signature.inputs[argument.index])
                elif argument not in body.incoming and argument not in inside:
                    self._set(argument, self.unknown(argument.type))

    def _signature_of(self, op: Operation | None) -> Signature | None:
        return self.signatures.get(op.sym_name) if isinstance(op, func.Func) else None

    def _complete_inputs(self, signature: Signature) -> None:
        """Give a type to what nothing flows into, as in a function that is never called."""
        declared = signature.function.function_type
        for index, type in enumerate(declared.inputs):
            if isinstance(type, TensorType) and index not in signature.inputs:
                self._pass(signature, index, self.identity(type))
        self._settle()

    def _complete_results(self, signature: Signature) -> None:
        """The same for the results of a function that never returns."""
        for index, type in enumerate(signature.function.function_type.results):
            if isinstance(type, TensorType) and index not in signature.results:
                self._give(signature, index, self.identity(type))
                self._settle()

    def operand_type(self, use: Use) -> BufferType | None:
        """What an operand's buffer must be cast to, now that all types are known."""
        op = use.op
        if isinstance(op, func.Call) and op.callee in self.signatures:
            return self.signatures[op.callee].inputs[use.index]
        if isinstance(op, func.Return) and (signature := self._signature_of(op.parent)):
            return None if use.index in signature.dropped else signature.results[use.index]
        return self.required.get(use)

    # Propagation.

    def _revisit(self, op: Operation) -> None:
        if op in self._index and op not in self._queued:
            self._queued.add(op)
            heapq.heappush(self._pending, self._index[op])

    def _set(self, value: AnyValue, type: BufferType) -> None:
        if self.types.get(value) is not type:
            self.types[value] = type
            for use in value.uses:
                self._revisit(use.op)

    def _settle(self) -> None:
        while self._pending:
            op, plan = self._ops[heapq.heappop(self._pending)]
            self._queued.remove(op)
            known = [use for use in op.slots if plan.donors.get(use, use).value in self.types]
            for use in known:
                if use in plan.body.targets:
                    self._flow(use, plan)
            if isinstance(op, func.Call) and op.callee in self.signatures:
                self._call(op, known)
            elif isinstance(op, func.Return) and (signature := self._signature_of(op.parent)):
                for use in known:
                    if signature.fixed_results:
                        self._fit(use, signature.results[use.index])
                    else:
                        self._give(signature, use.index, self.of(use))
            elif len(known) == len(tensors(op.operands)):
                self._apply(op, plan, known)

    def _fit(self, use: Use, required: BufferType) -> None:
        self.required[use] = required
        if not views.casts_to(self.of(use), required):
            self.misfits.add(use)

    def _join(self, at: Operation, old: BufferType | None, new: BufferType) -> BufferType:
        if old and old.space != new.space:
            raise at.error(
                f"brings together buffers in different memory spaces: {old} and {new}",
                fix="copy one of them with bufferization.alloc_tensor",
                kind=UnsupportedError,
            )
        return views.join(old or new, new)

    def _flow(self, use: Use, plan: FunctionPlan) -> None:
        targets = plan.body.targets[use]
        joined = self.of(use)
        for target in targets:  # They take one operand, so they have one type.
            joined = self._join(use.op, self.types.get(target), joined)
        for target in targets:
            if self.types.get(target) is not joined:
                self._set(target, joined)
                for other in plan.body.incoming[target]:
                    self._revisit(other.op)

    def _pass(self, signature: Signature, index: int, given: BufferType) -> None:
        function = signature.function
        signature.inputs[index] = self._join(function, signature.inputs.get(index), given)
        self._set(function.body.entry.arguments[index], signature.inputs[index])

    def _give(self, signature: Signature, index: int, given: BufferType) -> None:
        joined = self._join(signature.function, signature.results.get(index), given)
        if signature.results.get(index) is not joined:
            signature.results[index] = joined
            for call in signature.calls:
                self._revisit(call)

    def _call(self, op: func.Call, known: list[Use]) -> None:
        signature = self.signatures[op.callee]
        for use in known:
            if use.index in signature.fixed_inputs:
                self._fit(use, signature.inputs[use.index])
            else:
                self._pass(signature, use.index, self.of(use))
        for result in tensors(op.values):
            if result.index in signature.dropped:
                use = op.slots[signature.dropped[result.index]]
                if use in known:
                    self._set(result, views.recast(self.of(use), result.type))
            elif result.index in signature.results:
                self._set(result, signature.results[result.index])

    def _apply(self, op: Operation, plan: FunctionPlan, operands: list[Use]) -> None:
        model, same = plan.body.models[op], dict[AnyValue | None, Use]()
        for use in operands:
            given = self.of(use)
            if (required := model.required_type(op, use, given)) is not given:
                self._fit(use, required)
            elif use not in self.misfits:
                self.required.pop(use, None)  # It was required of a type that has since grown.
        for access in plan.body.accesses[op]:
            same[access.same_buffer] = access.use
            if access.inside:
                self._set(access.inside, self.of(access.use))
        for result in op.values:
            if is_tensor(result) and result not in plan.body.incoming:
                if self._options.must_infer_memory_space and not _tells_space(op):
                    fix = "use bufferization.alloc_tensor with a memory_space"
                    raise op.error("could not infer memory space", fix=fix, kind=UnsupportedError)
                chosen = model.result_type(op, result, self)
                if chosen is None and result in same:
                    chosen = views.recast(self.of(same[result]), result.type)
                self._set(result, chosen or self.identity(result.type))


def _tells_space(op: Operation) -> bool:
    shaped = (isinstance(value.type, TensorType | BufferType) for value in op.operands)
    return "memory_space" in op.properties or isinstance(op, func.Call) or any(shaped)


def _layout(function: func.Func, given: Attribute, rank: int) -> StridedLayout | None:
    if isinstance(given, StridedLayoutAttr) and len(given.value.strides) == rank:
        return given.value
    if isinstance(given, AffineMapAttr) and (map := given.value).dims == rank:
        if map.is_identity:
            return None
        if len(map.results) == 1:
            terms, offset = map.results[0].linear
            if all(isinstance(term, Dim) for term in terms):
                return StridedLayout(tuple(terms.get(Dim(d), 0) for d in range(rank)), offset)
    raise function.error(
        f"has an argument of rank {rank}, for which {given} is not a strided layout",
        fix="write it as strided<[...], offset: ...>, with one stride for each dimension",
        kind=UnsupportedError,
    )
