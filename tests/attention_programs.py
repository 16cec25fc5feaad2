"""Attention in the ways that front ends write it, with what NumPy makes of the same in f64."""

import re
from dataclasses import dataclass

import numpy as np
from arrays import FLOATS
from on_gpu import lowered, ptx_of

import terrace
from terrace.ir.pipeline import Context
from terrace.target import GPUS
from terrace.transforms.gpu.attention import fuse_attention
from terrace.transforms.simplify import simplify

MINUS_INFINITY = "0xFF800000"


class Writer:
    """Generic ops on tensors whose dimensions are letters. A size of None is dynamic."""

    def __init__(self, sizes):
        self.sizes, self.lines, self.known = sizes, [], {}

    def type(self, name):
        dims, element = self.known[name]
        return f"tensor<{'x'.join([*(str(self.sizes[d] or '?') for d in dims), element])}>"

    def generic(self, name, dims, element, inputs, body, start=None):
        """`body` gets `%a`, `%b` and so on, then `%out`, and defines `%r`."""
        self.known[name] = dims, element
        every = [*(self.known[each] for each in inputs), (dims, element)]
        loops = list(dict.fromkeys(dims + "".join(own for own, _ in every)))
        maps = ", ".join(f"affine_map<({', '.join(loops)}) -> ({', '.join(d)})>" for d, _ in every)
        kinds = ", ".join('"parallel"' if loop in dims else '"reduction"' for loop in loops)
        names = [*"abc"[: len(inputs)], "out"]
        arguments = ", ".join(f"%{n}: {own}" for n, (_, own) in zip(names, every, strict=True))
        type, dynamic = self.type(name), ", ".join(f"%{d}_" for d in dims if not self.sizes[d])
        self.lines.append(f"%{name}_0 = tensor.empty({dynamic}) : {type}")
        if start:
            self.lines += [
                f"%{name}_s = arith.constant {start}" + f" : {element}" * (element != "i1"),
                f"%{name}_1 = linalg.fill ins(%{name}_s : {element}) outs(%{name}_0 : {type})"
                f" -> {type}",
            ]
        ins = ", ".join(f"%{each}" for each in inputs)
        ins = f"ins({ins} : {', '.join(map(self.type, inputs))})" if inputs else ""
        body = re.sub(r"INDEX\((\w)\)", lambda m: f"linalg.index {loops.index(m[1])} : index", body)
        self.lines.append(
            f"%{name} = linalg.generic {{indexing_maps = [{maps}], iterator_types = [{kinds}]}}"
            f" {ins} outs(%{name}_{int(bool(start))} : {type}) {{\n^bb0({arguments}):\n"
            + body.replace(";", "\n")
            + f"\nlinalg.yield %r : {element}\n}} -> {type}"
        )


@dataclass(frozen=True)
class Case:
    """Dimensions: b and g are the batch, i queries, j keys, d and e the heads."""

    element: str = "f16"
    sizes: tuple = (2, 1, 70, 150, 64, 64)
    layouts: tuple = ("bid", "bjd", "bje", "bie")
    dynamic: str = ""
    mask: str | None = None
    """`select` or `add` hides the keys after query + `offset`. Letters name an added argument."""
    offset: int = 0
    is_safe: bool = False
    """A row of minus infinity gives zeros, as in PyTorch."""

    def shape(self, dims):
        return [self.sizes["bgijde".index(dim)] for dim in dims]

    def text(self):
        t, (*given, result) = self.element, self.layouts
        w = Writer({d: None if d in self.dynamic else self.shape(d)[0] for d in "bgijde"})
        w.known = {name: (dims, t) for name, dims in zip("qkv", given, strict=True)}
        if self.mask not in (None, "select", "add"):
            w.known["m"] = self.mask, "f32"
        signature = ", ".join(f"%{name}: {w.type(name)}" for name in w.known)
        for dim in self.dynamic:
            name = "q" if dim in given[0] else "k"
            w.lines.append(f"%{dim}_n = arith.constant {w.known[name][0].index(dim)} : index")
            w.lines.append(f"%{dim}_ = tensor.dim %{name}, %{dim}_n : {w.type(name)}")
        row = "".join(d for d in "bgi" if d in result)
        full, wide = row + "j", f"%y = arith.extf %b : {t} to f32; %z = arith.mulf %x, %y : f32"
        sums = f"%x = arith.extf %a : {t} to f32; {wide}; %r = arith.addf %out, %z : f32"
        w.generic("qk", full, "f32", "qk", sums, "0.0")
        scaled = "%f = arith.constant 0.125 : f32; %x = arith.mulf %a, %f : f32"
        w.generic("s", full, "f32", ["qk", *w.known.keys() & {"m"}], f"{scaled}; {self._masked()}")
        w.generic("top", row, "f32", "s", "%r = arith.maximumf %a, %out : f32", MINUS_INFINITY)
        body = "%x = arith.subf %a, %b : f32; %r = math.exp %x : f32"
        w.generic("ex", full, "f32", ["s", "top"], body)
        w.generic("total", row, "f32", ["ex"], "%r = arith.addf %a, %out : f32", "0.0")
        body = "%x = arith.cmpf oeq, %a, %lowest : f32; %r = arith.andi %x, %out : i1"
        w.generic("none", row, "i1", "s", body, "true")
        kept = "%y = arith.select %c, %zero, %x : f32; %r = arith.truncf %y"
        kept = kept if self.is_safe else "%r = arith.truncf %x"
        body = f"%x = arith.divf %a, %b : f32; {kept} : f32 to {t}"
        w.generic("p", full, t, ["ex", "total", "none"], body)
        w.generic("o", row + "e", "f32", "pv", sums, "0.0")
        w.generic("y_", result, t, "o", f"%r = arith.truncf %a : f32 to {t}")
        lines = "\n".join(w.lines)
        return f"""func.func @main({signature}) -> {w.type("y_")} {{
          %zero = arith.constant 0.0 : f32
          %lowest = arith.constant {MINUS_INFINITY} : f32
          {lines}
          return %y_ : {w.type("y_")}
        }}"""

    def _masked(self):
        if self.mask is None:
            return "%r = arith.mulf %a, %f : f32"
        seen = (
            f"%i = INDEX(i); %j = INDEX(j); %n = arith.constant {self.offset} : index;"
            " %l = arith.addi %i, %n : index; %seen = arith.cmpi sle, %j, %l : index"
        )
        return {
            "select": f"{seen}; %r = arith.select %seen, %x, %lowest : f32",
            "add": f"{seen}; %h = arith.select %seen, %zero, %lowest : f32;"
            " %r = arith.addf %x, %h : f32",
        }.get(self.mask, "%r = arith.addf %x, %b : f32")

    def arguments(self):
        random = np.random.default_rng(0)
        given = [random.standard_normal(self.shape(dims)) for dims in self.layouts[:3]]
        given = [each.astype(FLOATS[self.element]) for each in given]
        if self.mask not in (None, "select", "add"):
            given.append(random.standard_normal(self.shape(self.mask)).astype(np.float32))
        return given

    def wanted(self, *arguments):
        q, k, v, *mask = (each.astype(np.float64) for each in arguments)
        left, right, values, result = self.layouts
        full = "".join(d for d in "bgi" if d in result) + "j"
        with np.errstate(all="ignore"):
            s = np.einsum(f"{left},{right}->{full}", q, k) / 8
            seen = np.tri(*s.shape[-2:], self.offset, bool)
            if mask:
                s += np.einsum(f"{self.mask},{full}->{full}", mask[0], np.ones(s.shape))
            elif self.mask:
                hidden = -np.inf if self.mask == "select" else s - np.inf
                s = np.where(seen, s, hidden)
            e = np.exp(s - s.max(-1, keepdims=True, initial=-np.inf))
            p = e / e.sum(-1, keepdims=True)
            p = np.where((s == -np.inf).all(-1, keepdims=True) & self.is_safe, 0, p)
            return np.einsum(f"{full},{values}->{result}", p, v)


def said(context):
    return " ".join(remark.message for remark in context.remarks if remark.kind == "attention")


def compiled(case, text=None, **options):
    compilation = lowered(text or case.text(), arch="sm_90", **options)
    assert "is one kernel" in said(compilation.context)
    assert ("causal" in said(compilation.context)) == (case.mask in ("add", "select"))
    assert sum("wgmma" in each for each in ptx_of(compilation)) == 1
    return compilation


def check(case, program, arguments):
    got, want = program(*arguments).astype(np.float64), case.wanted(*arguments)
    bound = 2**-9 if case.element == "f16" else 2**-6
    np.testing.assert_allclose(got, want, bound, bound, strict=True)
    return got


def decision(text, **options):
    module, context = terrace.parse(text), Context(gpu=GPUS["sm_90"], **options)
    simplify(module, context=context)
    fuse_attention(module, context=context)
    assert ("gpu.launch" in str(module)) == ("one kernel" in said(context))
    return said(context)
