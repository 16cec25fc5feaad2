"""Contractions with any layout of their operands, compiled for sm_90."""

from dataclasses import dataclass

import numpy as np
from arrays import FLOATS
from on_gpu import lowered, whole

from terrace.target import Tuning


@dataclass
class Product:
    """`spec` is as for `einsum`, over the letters in `sizes`. The result is an `element`."""

    sizes: dict
    spec: str = "mk,kn->mn"
    element: str = "f16"

    def tensor(self, letters, element):
        return f"tensor<{''.join(f'{self.sizes[each]}x' for each in letters)}{element}>"

    def __str__(self):
        t, (a, b, c) = self.element, self.spec.replace("->", ",").split(",")
        maps = (f"affine_map<({', '.join(c)}, k) -> ({', '.join(each)})>" for each in (a, b, c))
        x, y, sums = self.tensor(a, t), self.tensor(b, t), self.tensor(c, "f32")
        dynamic, lines = [each for each in c if self.sizes[each] == "?"], []
        for each in dynamic:
            name, letters, type = ("%x", a, x) if each in a else ("%y", b, y)
            lines.append(f"%at_{each} = arith.constant {letters.index(each)} : index")
            lines.append(f"%size_{each} = tensor.dim {name}, %at_{each} : {type}")
        return f"""func.func @main(%x: {x}, %y: {y}) -> {self.tensor(c, t)} {{ {" ".join(lines)}
          %zero = arith.constant 0.0 : f32
          %empty = tensor.empty({", ".join(f"%size_{each}" for each in dynamic)}) : {sums}
          %start = linalg.fill ins(%zero : f32) outs(%empty : {sums}) -> {sums}
          %sums = linalg.contract indexing_maps = [{", ".join(maps)}]
              ins(%x, %y : {x}, {y}) outs(%start : {sums}) -> {sums}
          %rounded = arith.truncf %sums : {sums} to {self.tensor(c, t)}
          return %rounded : {self.tensor(c, t)}
        }}"""

    def lowered(self, tile=None, stages=None, kernel=None, observers=()):
        return lowered(str(self), Tuning(tile, None, stages, kernel), observers, arch="sm_90")

    def operands(self, **sizes):
        sizes, dtype = self.sizes | sizes, FLOATS[self.element]
        inputs = enumerate(self.spec.partition("->")[0].split(","))
        return [whole(*map(sizes.get, each), dtype=dtype, seed=seed) for seed, each in inputs]

    def check(self, program, **sizes):
        x, y = self.operands(**sizes)
        want = np.einsum(self.spec, x.astype(np.float32), y.astype(np.float32)).astype(x.dtype)
        np.testing.assert_array_equal(program(x, y).view(np.uint16), want.view(np.uint16))
