"""Write small linalg programs in einsum notation, and run them before and after passes."""

import re

import numpy as np

from terrace import interpreter
from terrace.dialects import linalg
from terrace.ir.syntax import parse_text
from terrace.ir.types import DYNAMIC, dtype_of

MULTIPLY_ADD = "%p = arith.mulf %a, %b : f32\n%r = arith.addf %o, %p : f32"
ADD = "%r = arith.addf %a, %b : f32"
EXP = "%r = math.exp %a : f32"
SUM = "%r = arith.addf %a, %o : f32"


class Program:
    """Builds `@main`. A value is its name, and `types` knows its shape and element."""

    def __init__(self):
        self.arguments, self.lines, self.types = [], [], {}

    def type(self, value):
        shape, element = self.types[value]
        return f"tensor<{''.join(f'{size}x' for size in shape)}{element}>"

    def argument(self, *shape, element="f32"):
        self.arguments.append(name := f"%arg{len(self.arguments)}")
        self.types[name] = shape, element
        return name

    def op(self, text, *shape, element="f32"):
        """Add an op, in whose text `TYPE` stands for its result's type."""
        name = f"%v{len(self.lines)}"
        self.types[name] = shape, element
        self.lines.append(f"{name} = {text.replace('TYPE', self.type(name))}")
        return name

    def constant(self, *shape):
        data = np.random.default_rng(len(self.lines)).standard_normal(shape, np.float32)
        return self.op(f'arith.constant dense<"0x{data.tobytes().hex()}"> : TYPE', *shape)

    def generic(self, spec, body, *inputs, element="f32", start=0.0, sizes=None):
        """`spec` is like "m k, k n -> m n"; an index may be an expression such as `2*y+i`.

        In `body` the inputs' elements are %a, %b and %c, the output's is %o, and %r is yielded.
        """
        *reads, written = (each.split() for each in re.split(",|->", spec))
        loops = list(dict.fromkeys(written + re.findall("[a-z]", spec)))
        known = {
            index: (size, value, dim)
            for value, indices in zip(inputs, reads, strict=True)
            for dim, (index, size) in enumerate(zip(indices, self.types[value][0], strict=True))
        }
        shape = [(sizes or {}).get(index) or known[index][0] for index in written]
        dims = []
        for index in (index for index, size in zip(written, shape, strict=True) if size == "?"):
            _, value, dim = known[index]
            which = self.op(f"arith.constant {dim} : index")
            dims.append(self.op(f"tensor.dim {value}, {which} : {self.type(value)}"))
        out = self.op(f"tensor.empty({', '.join(dims)}) : TYPE", *shape, element=element)
        if len(loops) > len(written):
            first = self.op(f"arith.constant {start} : {element}")
            fill = f"linalg.fill ins({first} : {element}) outs({out} : TYPE) -> TYPE"
            out = self.op(fill, *shape, element=element)
        maps = (f"affine_map<({', '.join(loops)}) -> ({', '.join(m)})>" for m in (*reads, written))
        kinds = ('"parallel"' if loop in written else '"reduction"' for loop in loops)
        elements = [f"%{n}: {self.types[v][1]}" for n, v in zip("abc", inputs, strict=False)]
        text = f"""linalg.generic
            {{indexing_maps = [{", ".join(maps)}], iterator_types = [{", ".join(kinds)}]}}
            ins({", ".join(inputs)} : {", ".join(map(self.type, inputs))}) outs({out} : TYPE) {{
            ^bb0({", ".join(elements)}, %o: {element}):
              {body}
              linalg.yield %r : {element}
            }} -> TYPE"""
        return self.op(text, *shape, element=element)

    def matmul(self, x, y):
        return self.generic("m k, k n -> m n", MULTIPLY_ADD, x, y)

    def transpose(self, x, *order):
        shape = [self.types[x][0][dim] for dim in order]
        out = self.op("tensor.empty() : TYPE", *shape)
        operands = f"ins({x} : {self.type(x)}) outs({out} : TYPE)"
        return self.op(f"linalg.transpose {operands} permutation = {list(order)}", *shape)

    def softmax(self, x, rows="m"):
        whole = f"{rows} n"
        fold, spread = f"{whole} -> {rows}", f"{whole}, {rows} -> {whole}"
        top = self.generic(fold, "%r = arith.maximumf %a, %o : f32", x, start="0xFF800000")
        less = self.generic(spread, "%r = arith.subf %a, %b : f32", x, top)
        grown = self.generic(f"{whole} -> {whole}", EXP, less)
        total = self.generic(fold, SUM, grown)
        return self.generic(spread, "%r = arith.divf %a, %b : f32", grown, total)

    def reshape(self, kind, value, groups, *shape):
        sizes = f" output_shape {list(shape)}" if kind == "expand" else ""
        text = f"tensor.{kind}_shape {value} {groups}{sizes} : {self.type(value)} into TYPE"
        return self.op(text, *shape, element=self.types[value][1])

    def pad(self, value, low, high):
        zero, shape = self.op("arith.constant 0.0 : f32"), self.types[value][0]
        indices = ", ".join(f"%i{dim}: index" for dim in range(len(shape)))
        text = f"""tensor.pad {value} low{low} high{high} {{
            ^bb0({indices}): tensor.yield {zero} : f32 }} : {self.type(value)} to TYPE"""
        return self.op(text, *map(sum, zip(low, shape, high, strict=True)))

    def text(self, *results):
        arguments = ", ".join(f"{name}: {self.type(name)}" for name in self.arguments)
        types, body = ", ".join(map(self.type, results)), "\n".join(self.lines)
        ending = f"return {', '.join(results)} : {types}"
        return f"func.func @main({arguments}) -> ({types}) {{\n{body}\n{ending}\n}}"


def random_arguments(text, dynamic=13):
    """Seeded arguments for `@main`, in which every dynamic size is `dynamic`."""
    random, main = np.random.default_rng(0), parse_text(text).body.entry.last
    return [
        (random.standard_normal([dynamic if n == DYNAMIC else n for n in type.shape]) * 2).astype(
            dtype_of(type.element)
        )
        for type in main.function_type.inputs
    ]


def assert_same(text, module, dynamic=13, tolerance=0.0):
    """`module` computes what `text` does, to within `tolerance` of the largest finite number."""
    arguments = random_arguments(text, dynamic)
    wanted, got = (interpreter.run(each, "main", arguments) for each in (parse_text(text), module))
    for x, y in zip(got, wanted, strict=True):
        scale = np.abs(y[np.isfinite(y)]).max(initial=0)
        np.testing.assert_allclose(x, y, rtol=0, atol=tolerance * scale, strict=True)


def generics(module):
    return module.find(linalg.Generic)


def count(module, name):
    return sum(op.name == name for op in module.walk())
