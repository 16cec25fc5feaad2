"""Whole functions: the ops of `ops` in loops, branches and calls."""

import math
from typing import NamedTuple

from generated.aliasing.ops import Ops
from generated.aliasing.values import LARGEST, Kind, Scope
from generated.text import declared, listed, typed

STRAIGHT = {
    **dict.fromkeys(["generic", "insert", "extract", "extract_slice", "insert_slice", "window"], 4),
    **dict.fromkeys(["fill", "transfer", "reshape", "select", "call"], 2),
    **dict.fromkeys(["constant", "matmul", "named", "halves", "pad", "generate", "concat"], 1),
    **dict.fromkeys(["elements", "buffer", "snapshot", "materialize", "twice"], 1),
}
NESTED = {
    "for": 5,
    "if": 3,
    "forall": 2,
    "while": 2,
    "recursion": 2,
    **dict.fromkeys(["switch", "branches", "capture", "handover"], 1),
}


class Function(NamedTuple):
    name: str
    inputs: list
    outputs: list


class Writer(Ops):
    def __init__(self, seed):
        super().__init__(seed)
        self.functions, self.current, self.recursive = [], None, set()
        # Each program has its own few favourite ops, so that rare ones meet each other.
        self.weights = {
            name: weight * self.random.choice([0, 1, 1, 4]) + 0.01
            for name, weight in (STRAIGHT | NESTED).items()
        }

    def statements(self, scope, most):
        names = list(self.weights if scope.depth < 2 else STRAIGHT)
        weights = [self.weights[name] for name in names]
        for name in self.random.choices(names, weights, k=self.random.randint(most // 3, most)):
            made = getattr(self, f"write_{name}")(scope)
            scope.tensors += [tensor for tensor in made if math.prod(tensor.shape) <= LARGEST]
            if made and scope.depth == 0 and self.chance(0.5 if name in NESTED else 0.15):
                # Write one result, and see whether a tensor that may share its buffer changed.
                written = [self.updated(scope, self.random.choice(made))]
                self.observe(scope, self.random.choice([*made, *written, self.any(scope)]))
                scope.tensors += written if math.prod(written[0].shape) <= LARGEST else []

    def block(self, scope, kinds, carried=()):
        """Write some statements, and choose values of these kinds: often `carried`, updated."""
        self.statements(scope, 2)
        chosen = []
        for slot, kind in enumerate(kinds):
            if carried and self.chance(0.5):
                scope.tensors.append(self.updated(scope, carried[slot]))
                chosen.append(scope.tensors[-1])
            else:
                chosen.append(self.of_kind(scope, kind))
        if len(kinds) > 1 and kinds[0] == kinds[1] and self.chance(0.3):
            chosen[:2] = chosen[1::-1]
        return chosen

    def some(self, scope):
        tensors = [self.any(scope) for _ in range(self.random.choice([1, 1, 2, 2, 3]))]
        return tensors, [tensor.kind for tensor in tensors]

    def write_window(self, scope):
        """Update a slice and put it back: mostly where it came from, but not always."""
        whole = self.any(scope)
        kind, box = self.part(scope, whole)
        scope.tensors.append(part := self.extract_slice(whole, kind, box))
        for _ in range(self.random.randint(1, 2)):
            scope.tensors.append(part := self.updated(scope, part))
            if self.chance(0.3):
                self.random.choice([self.write_extract] * 2 + [self.sibling])(scope)
        if self.chance(0.15):
            box = self.box(scope, whole, kind, len(kind.shape) < len(whole.shape))
        into = self.of_kind(scope, whole.kind) if self.chance(0.2) else whole
        return [self.insert_slice(part, into, box)]

    def sibling(self, scope):
        scope.tensors.append(self.updated(scope, self.any(scope)))

    def write_if(self, scope):
        tensors, kinds = self.some(scope)
        results = self.results(f"scf.if {self.condition(scope)} -> ({listed(kinds)}) {{", kinds)
        for end in "} else {", "}":
            self.emit(f"scf.yield {typed(self.block(scope.inner(), kinds, tensors))}\n{end}")
        return results

    def write_switch(self, scope):
        tensors, kinds = self.some(scope)
        results = self.results(f"scf.index_switch {self.index(scope, 3)} -> {listed(kinds)}", kinds)
        for label in "case 0", "case 1", "default":
            self.emit(f"{label} {{")
            self.emit(f"scf.yield {typed(self.block(scope.inner(), kinds, tensors))}\n}}")
        return results

    def trips(self, scope):
        return self.index(scope, 4) if self.chance(0.6) else self.constant(3)

    def write_for(self, scope):
        (inits, kinds), counter = self.some(scope), self.name()
        carried = self.fresh(kinds)
        bound = listed(f"{c} = {init}" for c, init in zip(carried, inits, strict=True))
        head = f"scf.for {counter} = %z to {self.trips(scope)} step {self.constant(1)}"
        results = self.results(f"{head} iter_args({bound}) -> ({listed(kinds)}) {{", kinds)
        yielded = self.block(scope.inner(carried, [counter]), kinds, carried)
        self.emit(f"scf.yield {typed(yielded)}\n}}")
        return results

    def write_capture(self, scope):
        """Each trip reads and then writes a tensor from outside, which has no other user."""
        outer = self.updated(scope, self.any(scope))

        def trip(inner, total):
            self.observe(inner, outer)
            self.observe(inner, self.updated(inner, outer))
            return self.write_insert(inner, total, inner.scalars[-1])[0]

        return self.three_trips(scope, self.any(scope), trip)

    def write_handover(self, scope):
        """Each trip writes its tensor, and hands the next a tensor from outside."""
        first = self.any(scope)
        outer = self.of_kind(scope, first.kind)

        def trip(inner, carried):
            self.updated(inner, carried)
            return outer

        return self.three_trips(scope, first, trip)

    def three_trips(self, scope, init, trip):
        (carried,), counter = self.fresh([init.kind]), self.name()
        head = f"affine.for {counter} = 0 to 3 iter_args({carried} = {init})"
        result = self.tensor(f"{head} -> ({init.kind}) {{", init.kind)
        self.emit(f"affine.yield {typed([trip(scope.inner(indices=[counter]), carried)])}\n}}")
        self.observe(scope, result)
        return [result]

    def write_while(self, scope):
        (inits, kinds), trips = self.some(scope), self.trips(scope)
        before, after, results = self.fresh(kinds), self.fresh(kinds), self.fresh(kinds)
        first, second, types = self.name(), self.name(), f"index, {listed(kinds)}"
        bound = listed(f"{c} = {init}" for c, init in zip(before, inits, strict=True))
        self.emit(
            f"{self.name()}, {listed(results)} = scf.while ({first} = %z, {bound})"
            f" : ({types}) -> ({types}) {{"
        )
        inner = scope.inner(before, [first])
        passed = self.block(inner, kinds, before) if self.chance(0.5) else before
        more = self.value(f"arith.cmpi slt, {first}, {trips} : index")
        self.emit(f"scf.condition({more}) {first}, {listed(passed)} : {types}")
        self.emit(f"}} do {{\n^bb0({second}: index, {declared(after)}):")
        yielded = self.block(scope.inner(after, [second]), kinds, after)
        following = self.value(f"arith.addi {second}, {self.constant(1)} : index")
        self.emit(f"scf.yield {following}, {listed(yielded)} : {types}\n}}")
        return results

    def write_forall(self, scope):
        """Each trip has its own rows of the shared outputs, and sees no others of them."""
        whole = self.kind()
        outs = [self.of_kind(scope, whole) for _ in range(self.random.choice([1, 1, 2]))]
        shared, trip = self.fresh([whole] * len(outs)), self.name()
        rows = self.random.choice([1, whole.shape[0] // 2])
        count = whole.shape[0] // rows - self.chance(0.2)
        bound = listed(f"{each} = {out}" for each, out in zip(shared, outs, strict=True))
        head = f"scf.forall ({trip}) in ({count}) shared_outs({bound})"
        results = self.results(f"{head} -> ({listed([whole] * len(outs))}) {{", [whole] * len(outs))
        start = self.value(f"affine.apply affine_map<(d) -> (d * {rows})>({trip})")
        kind, rank = Kind((rows, *whole.shape[1:])), len(whole.shape)
        box = f"[{listed([start, 0][:rank])}] [{listed(kind.shape)}] [{listed([1] * rank)}]"
        own = [
            self.extract_slice(each if self.chance(0.8) else out, kind, box)
            for each, out in zip(shared, outs, strict=True)
        ]
        parts = self.block(scope.inner(own, [trip]), [kind] * len(outs), own)
        self.emit("scf.forall.in_parallel {")
        for part, each in zip(parts, shared, strict=True):
            self.emit(f"tensor.parallel_insert_slice {part} into {each}{box} : {kind} into {whole}")
        self.emit("}\n}")
        return results

    def write_branches(self, scope):
        tensors, kinds = self.some(scope)
        results = self.results(f"scf.execute_region -> ({listed(kinds)}) {{", kinds)
        inner = scope.inner()
        self.branches(inner, tensors)
        self.emit(f"scf.yield {typed(self.block(inner, kinds))}\n}}")
        return results

    def branches(self, scope, tensors):
        """A loop or a choice made of blocks. `scope` gains what the last block can see."""
        kinds = [tensor.kind for tensor in tensors]
        joined, (head, body, done) = self.fresh(kinds), (self.name("^") for _ in range(3))
        if self.chance(0.5):
            self.emit(f"cf.cond_br {self.condition(scope)}, {body}, {done}({typed(tensors)})")
            self.emit(f"{body}:")
            self.emit(f"cf.br {done}({typed(self.block(scope.inner(), kinds, tensors))})")
            self.emit(f"{done}({declared(joined)}):")
        else:
            counter, trips, types = self.name(), self.trips(scope), f"index, {listed(kinds)}"
            self.emit(f"cf.br {head}(%z, {listed(tensors)} : {types})")
            self.emit(f"{head}({counter}: index, {declared(joined)}):")
            more = self.value(f"arith.cmpi slt, {counter}, {trips} : index")
            self.emit(f"cf.cond_br {more}, {body}, {done}\n{body}:")
            passed = self.block(scope.inner(joined, [counter]), kinds, joined)
            following = self.value(f"arith.addi {counter}, {self.constant(1)} : index")
            self.emit(f"cf.br {head}({following}, {listed(passed)} : {types})\n{done}:")
        scope.tensors += joined

    def call(self, scope, function, fuel):
        tensors = [self.of_kind(scope, kind) for kind in function.inputs]
        arguments = listed(["%z", self.recent(scope.indices), fuel, *tensors])
        outputs, scalar = self.fresh(function.outputs), self.name()
        self.emit(
            f"{scalar}, {listed(outputs)} = func.call @{function.name}({arguments}) : "
            f"(index, index, index, {listed(function.inputs)}) -> (i32, {listed(function.outputs)})"
        )
        scope.scalars.append(self.mixed([scope.scalars[-1], scalar]))
        return outputs

    def write_call(self, scope):
        if not self.functions or scope.depth > 1:
            return []
        fuel = self.constant(int(scope.depth == 0))
        return self.call(scope, self.random.choice(self.functions), fuel)

    def write_recursion(self, scope):
        if scope.depth or self.current.name in self.recursive:  # Or it would run for too long.
            return []
        self.recursive.add(self.current.name)
        kinds = self.current.outputs
        more = self.value("arith.cmpi sgt, %fuel, %z : index")
        results = self.results(f"scf.if {more} -> ({listed(kinds)}) {{", kinds)
        inner, less = scope.inner(), self.value(f"arith.subi %fuel, {self.constant(1)} : index")
        inner.tensors += self.call(inner, self.current, less)
        self.emit(f"scf.yield {typed(self.block(inner, kinds))}\n}} else {{")
        self.emit(f"scf.yield {typed(self.block(scope.inner(), kinds))}\n}}")
        return results

    def function(self, name):
        inputs, outputs = (
            [self.kind() for _ in range(self.random.randint(1, 3))] for _ in range(2)
        )
        self.current, scope = Function(name, inputs, outputs), Scope(self.fresh(inputs))
        visibility = "private " if name != "main" and self.chance(0.5) else ""
        self.emit(
            f"func.func {visibility}@{name}(%z: index, %k: index, "
            f"%fuel: index, {declared(scope.tensors)}) -> (i32, {listed(outputs)}) {{"
        )
        self.preamble, start = {"%seven": "arith.constant 7 : i32"}, len(self.lines)
        if name == "main":  # Otherwise the first write to each would need a copy anyway.
            for slot, tensor in enumerate(scope.tensors):
                scope.tensors[slot] = self.updated(scope, tensor) if self.chance(0.5) else tensor
        self.statements(scope, 6 if name == "main" else 3)
        if self.chance(0.15):
            self.branches(scope, self.some(scope)[0])
            self.statements(scope, 3)
        for _ in range(self.random.randrange(3)):
            self.write_extract(scope)
        returned = [self.of_kind(scope, kind) for kind in outputs]
        self.emit(f"return {scope.scalars[-1]}, {listed(returned)} : i32, {listed(outputs)}\n}}")
        self.lines[start:start] = (f"{value} = {op}" for value, op in self.preamble.items())
        self.functions.append(self.current)
