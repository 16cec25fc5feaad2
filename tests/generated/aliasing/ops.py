"""The ops of the programs, apart from control flow."""

import math

from generated.aliasing.values import Kind, Values
from generated.text import listed, typed


class Ops(Values):
    """Each `write_` method adds one op, and returns its new tensors."""

    def write_constant(self, scope):
        return [self.literal(self.kind().shape)]

    def write_fill(self, scope):
        scalar, out = self.scalar(scope), self.destination(scope, self.kind())
        line = f"linalg.fill ins({scalar} : i32) outs({typed([out])}) -> {out.kind}"
        return [self.tensor(line, out.kind)]

    def write_generic(self, scope, out=None, times=1):
        shape = (out or self.any(scope)).shape
        dims = ["i", "j"][: len(shape)]
        operands = []
        for _ in range(self.random.randint(0, 2)):
            order = self.random.choice([dims] * 4 + [dims[::-1], dims[-1:]])
            sizes = [shape[dims.index(dim)] for dim in order]
            operands.append((self.of_kind(scope, self.kind(sizes)), order))
        outs = [out or self.destination(scope, self.kind(shape))] * times
        reads_itself = outs[0] not in scope.empties and self.chance(0.3)
        if reads_itself and shape[1:] == shape[:1]:
            operands.append((outs[0], dims[::-1]))
        ins = [tensor for tensor, _ in operands]
        if self.chance(0.15):
            outs.append(outs[0] if self.chance(0.5) else self.destination(scope, self.kind(shape)))
        operands += [(tensor, dims) for tensor in outs]
        maps = listed(f"affine_map<({listed(dims)}) -> ({listed(o)})>" for _, o in operands)
        iterators = listed(['"parallel"'] * len(dims))
        results = self.results(
            f"linalg.generic {{indexing_maps = [{maps}], iterator_types = [{iterators}]}} "
            f"{f'ins({typed(ins)}) ' if ins else ''}outs({typed(outs)}) {{",
            [tensor.kind for tensor in outs],
        )
        elements = [self.name() for _ in operands]
        self.emit(f"^bb0({listed(f'{element}: i32' for element in elements)}):")
        unread = [*scope.empties, *outs[1:times]]
        read = [
            element
            for element, (tensor, _) in zip(elements, operands, strict=True)
            if tensor not in unread and self.chance(0.8)
        ]
        if self.chance(0.5 if reads_itself else 0.2):
            inner = scope.inner(outs[:reads_itself], [self.value("linalg.index 0 : index")])
            read.append(self.extract(inner))
        yielded = [self.mixed(read + ["%seven"] * 2 * slot) for slot in range(len(outs))]
        self.emit(f"linalg.yield {listed(yielded)} : {listed(['i32'] * len(outs))}")
        self.emit(f"}} -> ({listed(tensor.kind for tensor in outs)})")
        return results

    def write_matmul(self, scope):
        m, n, k = self.random.choices([2, 4, 4], k=3)
        *ins, out = (self.of_kind(scope, self.kind(s)) for s in ((m, k), (k, n), (m, n)))
        line = f"linalg.matmul ins({typed(ins)}) outs({typed([out])}) -> {out.kind}"
        return [self.tensor(line, out.kind)]

    def write_named(self, scope):
        source = self.any(scope)
        op = self.random.choice(["copy", "transpose", "reduce"] if source.shape[1:] else ["copy"])
        if op == "reduce":
            out = self.of_kind(scope, Kind(source.shape[1:]))
            op, rest = "reduce { arith.addi }", "dimensions = [0]"
        elif op == "transpose":
            source = self.cast(source, Kind(source.shape))
            out, rest = self.destination(scope, Kind(source.shape[::-1])), "permutation = [1, 0]"
        else:
            out, rest = self.destination(scope, source.kind), f"-> {source.kind}"
        line = f"linalg.{op} ins({typed([source])}) outs({typed([out])}) {rest}"
        return [self.tensor(line, out.kind)]

    def extract(self, scope):
        tensor = self.any(scope)
        place = f"{tensor}[{self.position(scope, tensor)}]"
        return self.value(f"tensor.extract {place} : {tensor.kind}")

    def write_extract(self, scope):
        scope.scalars.append(self.mixed([scope.scalars[-1], self.extract(scope)]))
        if self.chance(0.3):
            low = self.value(f"arith.andi {scope.scalars[-1]}, %seven : i32")
            scope.indices.append(self.value(f"arith.index_cast {low} : i32 to index"))
        return []

    def observe(self, scope, tensor):
        """Add all the elements of a tensor to the newest scalar, which its function returns."""
        total, kind = scope.scalars[-1], Kind(())
        start = self.tensor(f"tensor.from_elements {total} : {kind}", kind)
        dims = list(range(len(tensor.shape)))
        operands = f"ins({typed([tensor])}) outs({typed([start])}) dimensions = {dims}"
        summed = self.tensor(f"linalg.reduce {{ arith.addi }} {operands}", kind)
        scope.scalars.append(self.value(f"tensor.extract {summed}[] : {kind}"))

    def write_insert(self, scope, out=None, scalar=None):
        out = out or self.any(scope)
        place = f"{out}[{self.position(scope, out)}] : {out.kind}"
        return [self.tensor(f"tensor.insert {scalar or self.scalar(scope)} into {place}", out.kind)]

    def write_extract_slice(self, scope):
        whole = self.any(scope)
        return [self.extract_slice(whole, *self.part(scope, whole))]

    def write_insert_slice(self, scope, out=None):
        out = out or self.any(scope)
        kind, box = self.part(scope, out)
        return [self.insert_slice(self.of_kind(scope, kind), out, box)]

    def write_halves(self, scope):
        """Fill a destination piece by piece."""
        kind = self.kind()
        out, half = self.destination(scope, kind), Kind((kind.shape[0] // 2, *kind.shape[1:]))
        for start in self.random.sample([0, half.shape[0]], 2):
            rank = len(kind.shape)
            box = f"[{listed([start, 0][:rank])}] [{listed(half.shape)}] [{listed([1] * rank)}]"
            out = self.insert_slice(self.piece(scope, half), out, box)
        return [out]

    def piece(self, scope, kind):
        """Often computed just now, so that it could be computed in its final place."""
        if self.chance(0.5):
            return self.of_kind(scope, kind)
        piece = self.write_generic(scope, self.empty(scope, kind))[0]
        scope.tensors += [piece] if self.chance(0.3) else []
        return piece

    def write_pad(self, scope):
        source = self.piece(scope, self.kind())
        low, high = ([self.random.randrange(3) for _ in source.shape] for _ in range(2))
        shape = tuple(map(sum, zip(low, source.shape, high, strict=True)))
        kind = Kind(shape, source.kind.dynamic or self.chance(self.dynamic_share))
        low[0] = self.size(low[0]) if kind.dynamic else low[0]
        line = f"tensor.pad {source} low[{listed(low)}] high[{listed(high)}] {{"
        result = self.tensor(line, kind)
        self.elementwise_body(scope, kind, varies=self.chance(0.3))
        self.emit(f"}} : {source.kind} to {kind}")
        return [result]

    def elementwise_body(self, scope, kind, varies):
        indices = [self.name() for _ in kind.shape]
        self.emit(f"^bb0({listed(f'{index}: index' for index in indices)}):")
        inner = scope.inner(indices=indices)
        inner.tensors += self.write_insert(inner) if varies and self.chance(0.4) else []
        self.emit(f"tensor.yield {self.extract(inner) if varies else scope.scalars[-1]} : i32")

    def write_generate(self, scope):
        kind = self.kind()
        size = self.size(kind.shape[0]) if kind.dynamic else ""
        result = self.tensor(f"tensor.generate {size} {{", kind)
        self.elementwise_body(scope, kind, varies=True)
        self.emit(f"}} : {kind}")
        return [result]

    def write_concat(self, scope):
        shape = self.kind().shape
        parts = [self.piece(scope, self.kind(shape)) for _ in range(2)]
        dim = self.random.randrange(len(shape))
        dynamic = any(part.kind.dynamic for part in parts)
        kind = Kind(tuple(2 * n if d == dim else n for d, n in enumerate(shape)), dynamic)
        types = f"({listed(part.kind for part in parts)}) -> {kind}"
        return [self.tensor(f"tensor.concat dim({dim}) {listed(parts)} : {types}", kind)]

    def write_reshape(self, scope):
        source = self.any(scope)
        count, dynamic = math.prod(source.shape), source.kind.dynamic
        if len(source.shape) == 2:
            kind = Kind((count,), dynamic)
            line = f"tensor.collapse_shape {source} [[0, 1]] : {source.kind} into {kind}"
        else:
            width = self.random.choice([n for n in (1, 2, 4) if count % n == 0])
            kind = Kind((count // width, width), dynamic)
            rows = self.size(kind.shape[0]) if dynamic else kind.shape[0]
            line = (
                f"tensor.expand_shape {source} [[0, 1]] output_shape [{rows}, {width}]"
                f" : {source.kind} into {kind}"
            )
        if self.chance(0.15):
            sizes = f"tensor<{len(kind.shape)}xindex>"
            shape = self.value(f"arith.constant dense<{list(kind.shape)}> : {sizes}")
            line = f"tensor.reshape {source}({shape}) : ({source.kind}, {sizes}) -> {kind}"
        return [self.tensor(line, kind)]

    def write_elements(self, scope):
        kind, source = Kind(self.kind().shape), self.any(scope)
        if self.chance(0.3):
            line = f"bufferization.alloc_tensor() copy({source}) : {source.kind}"
            return [self.tensor(line, source.kind)]
        if self.chance(0.5):
            return [self.tensor(f"tensor.splat {self.scalar(scope)} : {kind}", kind)]
        elements = listed(self.scalar(scope) for _ in range(math.prod(kind.shape)))
        return [self.tensor(f"tensor.from_elements {elements} : {kind}", kind)]

    def write_transfer(self, scope, out=None):
        source, out = self.any(scope), out or self.any(scope)
        whole = source.shape == out.shape and self.chance(0.4)
        shape = out.shape if whole else (self.random.choice([2, 4]),)
        vector, masks = (f"vector<{'x'.join(map(str, shape))}x{t}>" for t in ("i32", "i1"))

        def access(tensor):
            zeros = listed(self.constant(0) for _ in tensor.shape)
            place = f"{tensor}[{zeros if whole else self.position(scope, tensor)}]"
            mask = ""
            if self.chance(0.3):
                bounds = listed(self.index(scope, size + 1) for size in shape)
                mask = f", {self.value(f'vector.create_mask {bounds} : {masks}')}"
            return place, mask + (f" {{in_bounds = [{listed(['true'] * len(shape))}]}}" * whole)

        place, rest = access(source)
        read = self.value(f"vector.transfer_read {place}, %seven{rest} : {source.kind}, {vector}")
        doubled = self.value(f"arith.addi {read}, {read} : {vector}")
        place, rest = access(out)
        line = f"vector.transfer_write {doubled}, {place}{rest} : {vector}, {out.kind}"
        return [self.tensor(line, out.kind)]

    def write_buffer(self, scope):
        """Hand a tensor out as a memref, which must not change when the tensor is written."""
        source, read_only = self.any(scope), self.chance(0.6)
        types = f"{source.kind} to {source.kind.memref}"
        line = f"bufferization.to_buffer {source} {'read_only' * read_only} : {types}"
        scope.buffers.append(buffer := self.tensor(line, source.kind))
        made = [self.updated(scope, source)] if self.chance(0.7) else []
        made += self.write_snapshot(scope)
        if not read_only:
            place = f"{buffer}[{self.position(scope, buffer)}] : {buffer.kind.memref}"
            self.emit(f"memref.store {self.scalar(scope)}, {place}")
        return made

    def write_snapshot(self, scope):
        if not scope.buffers:
            return []
        buffer = self.recent(scope.buffers)
        line = f"bufferization.to_tensor {buffer} : {buffer.kind.memref} to {buffer.kind}"
        self.observe(scope, tensor := self.tensor(line, buffer.kind))
        return [tensor]

    def write_materialize(self, scope):
        """The destination is the function's own, or a conflict would be an error."""
        kind = self.kind()
        line = f"bufferization.alloc_tensor() copy({self.of_kind(scope, kind)}) : {kind}"
        scope.tensors.append(out := self.tensor(line, kind))
        source = self.updated(scope, out) if self.chance(0.5) else self.piece(scope, kind)
        line = f"{source} in {out} : ({kind}, {kind}) -> {kind}"
        return [self.tensor(f"bufferization.materialize_in_destination {line}", kind)]

    def write_twice(self, scope):
        """One op with two results, from one destination that has no other user."""
        kind = self.kind()
        results = self.write_generic(scope, self.updated(scope, self.of_kind(scope, kind)), 2)
        self.observe(scope, results[0])
        return results

    def write_select(self, scope):
        first = self.any(scope)
        pair = listed([first, self.of_kind(scope, first.kind)])
        line = f"arith.select {self.condition(scope)}, {pair} : {first.kind}"
        return [self.tensor(line, first.kind)]

    def updated(self, scope, out):
        """`out` after some op that has it as its destination."""
        writers = [self.write_generic, self.write_insert, self.write_insert_slice]
        return self.random.choice([*writers, self.write_transfer])(scope, out)[0]
