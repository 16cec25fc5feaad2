"""Random ways to move and count elements: tracing them must change no scatter's result."""

import math
import random

import numpy as np
import pytest
from filechecked import same_results, transformed

COUNT, SIDE = 24, 30


def typed(shape):
    return f"tensor<{''.join(f'{n}x' for n in shape)}i64>"


class Writer:
    """Each method adds the ops that make a tensor of some shape, and returns its name."""

    def __init__(self, seed):
        self.random, self.lines, self.arguments = random.Random(seed), [], {}

    def add(self, text):
        self.lines.append(f"%v{len(self.lines)} = {text}")
        return f"%v{len(self.lines) - 1}"

    def any(self, shape, depth):
        ways = [self.reshaped, self.moved, self.moved, self.joined] if depth else [self.given]
        return self.random.choice([*ways, self.counted])(shape, depth - 1)

    def given(self, shape, _):
        numbers = [self.random.randrange(4) for _ in range(math.prod(shape))]
        self.arguments[name := f"%a{len(self.arguments)}"] = np.reshape(numbers, shape)
        return name

    def reshaped(self, shape, depth):
        other, left = [], math.prod(shape)
        for _ in range(self.random.randrange(3)):
            other.append(self.random.choice([n for n in range(1, left + 1) if left % n == 0]))
            left //= other[-1]
        other, flat = [*other, left], [math.prod(shape)]
        value = self.any(other, depth)
        if len(other) > 1:
            groups, types = [list(range(len(other)))], f"{typed(other)} into {typed(flat)}"
            value = self.add(f"tensor.collapse_shape {value} {groups} : {types}")
        if len(shape) > 1:
            groups, types = [list(range(len(shape)))], f"{typed(flat)} into {typed(shape)}"
            value = self.add(f"tensor.expand_shape {value} {groups} output_shape {shape} : {types}")
        return value

    def generic(self, shape, body, source=None, dims=()):
        loops = ", ".join(f"d{d}" for d in range(len(shape)))
        maps = [", ".join(f"d{d}" for d in dims)] * bool(source) + [loops]
        maps = ", ".join(f"affine_map<({loops}) -> ({each})>" for each in maps)
        ins = f"ins({source} : {typed([shape[d] for d in dims])})" if source else ""
        empty, kinds = self.add(f"tensor.empty() : {typed(shape)}"), ['"parallel"'] * len(shape)
        return self.add(
            f"linalg.generic {{indexing_maps = [{maps}], iterator_types = [{', '.join(kinds)}]}}"
            f" {ins} outs({empty} : {typed(shape)}) {{ ^bb0({'%x: i64, ' * bool(source)}%o: i64):"
            f" {body} linalg.yield %x : i64 }} -> {typed(shape)}"
        )

    def moved(self, shape, depth):
        """A transpose, a broadcast or a diagonal."""
        dims = self.random.choices(range(len(shape)), k=self.random.randint(1, 2))
        return self.generic(shape, "", self.any([shape[d] for d in dims], depth), dims)

    def counted(self, shape, _):
        divisor, kind = self.random.choice([1, 2, 3, 4, 5]), self.random.choice(["div", "rem"])
        kind = kind if max(shape) <= SIDE else "rem"
        body = f"""%i = linalg.index {self.random.randrange(len(shape))} : index
            %n = arith.constant {divisor} : index
            %j = arith.{kind}si %i, %n : index
            %x = arith.index_cast %j : index to i64"""
        return self.generic(shape, body)

    def joined(self, shape, depth, dim=None):
        dim = self.random.randrange(len(shape)) if dim is None else dim
        if shape[dim] == 1:
            return self.any(shape, depth)
        head, tail = ([*shape[:dim], n, *shape[dim + 1 :]] for n in (1, shape[dim] - 1))
        parts = ", ".join(self.reshaped(each, depth) for each in (head, tail))
        types = f"({typed(head)}, {typed(tail)}) -> {typed(shape)}"
        return self.add(f"tensor.concat dim({dim}) {parts} : {types}")


@pytest.mark.parametrize("seed", range(20))
def test_random_indices(seed):
    w, at, out = Writer(seed), typed([COUNT, 2]), typed([SIDE, SIDE])
    indices, updates = w.joined([COUNT, 2], 3, dim=1), w.reshaped([COUNT], 2)
    output = w.given([SIDE, SIDE], 0)
    parameters = ", ".join(f"{name}: {typed(x.shape)}" for name, x in w.arguments.items())
    text = f"""func.func @main({parameters}) -> {out} {{
      {" ".join(w.lines)}
      %r = tm_tensor.scatter {{dimension_map = array<i64: 1, 0>}} unique_indices(false)
          ins({updates}, {indices} : {typed([COUNT])}, {at}) outs({output} : {out}) {{
      ^bb0(%new: i64, %old: i64):
        %twice = arith.addi %old, %old : i64
        %less = arith.subi %twice, %new : i64
        tm_tensor.yield %less : i64
      }} -> {out}
      return %r : {out}
    }}"""
    same_results(text, transformed(text, "convert-tm-tensor"), *w.arguments.values())
