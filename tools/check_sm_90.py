"""Check kernels for sm_90 more widely than the tests have time for. It needs no GPU.

    python tools/check_sm_90.py [--first 0] [--programs 8] [--interpreted 1] [--every-choice]

Each seed makes a contraction with an epilogue, and picks its layouts, sizes, tile, stages and kind
of kernel. mlir-opt must accept every stage, ptxas must neither spill nor warn, and the simulator
must give the interpreter's results. The first few programs also run in the interpreter, once
mapped and once specialized. Then each of the tuner's tiles is assembled for a large product.
"""

import argparse
import random
import sys

import ml_dtypes
import numpy as np
from verify_stages import Judge, find_mlir_opt

import terrace
from terrace import api, interpreter
from terrace.backends.cuda import binary, ptxas
from terrace.ir.pipeline import Observer
from terrace.target import GPUS, KERNELS, Tuning
from terrace.transforms.gpu.choices import tunings

CHOICES = [each for each in tunings(GPUS["sm_90"]) if each.kernel != "cp-async"]
DTYPES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32}
PROGRAM = """
func.func @main(%a: {a}, %b: {b}, %c: {c}, %bias: {bias}) -> {result} {{
  {sizes}
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty({dynamic}) : {c}
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : {c}) -> {c}
  %sums = linalg.contract indexing_maps = [{product_maps}]
      ins(%a, %b : {a}, {b}) outs({start} : {c}) -> {c}
  %out = tensor.empty({dynamic}) : {result}
  %r = linalg.generic {{indexing_maps = [{epilogue_maps}], iterator_types = [{parallel}]}}
      ins(%sums, %bias : {c}, {bias}) outs(%out : {result}) {{
  ^bb0(%x: f32, %y: f32, %old: {element}):
    %i = linalg.index {rows} : index
    %j = linalg.index {columns} : index
    %below = arith.cmpi sle, %j, %i : index
    %moved = arith.addf %x, %y : f32
    %z = arith.select %below, %moved, %x : f32
    %new = {last}
    linalg.yield %new : {element}
  }} -> {result}
  return %r : {result}
}}"""


def program(sizes, layouts, dynamic, element, result, start):
    """`layouts` has the letters of the two operands, the sums and the bias."""
    a, b, c, bias = layouts

    def tensor(letters, element):
        shape = ("?" if each in dynamic else sizes[each] for each in letters)
        return f"tensor<{''.join(f'{size}x' for size in shape)}{element}>"

    def maps(loops, *operands):
        return ", ".join(f"affine_map<({','.join(loops)}) -> ({','.join(x)})>" for x in operands)

    sums, open_ = tensor(c, "f32"), [each for each in c if each in dynamic]
    lines = [f"%at_{x} = arith.constant {c.index(x)} : index" for x in open_]
    lines += [f"%size_{x} = tensor.dim %c, %at_{x} : {sums}" for x in open_]
    return PROGRAM.format(
        a=tensor(a, element),
        b=tensor(b, element),
        c=sums,
        bias=tensor(bias, "f32"),
        result=tensor(c, result),
        element=result,
        sizes="\n  ".join(lines),
        dynamic=", ".join(f"%size_{each}" for each in open_),
        start=start,
        product_maps=maps(c + "k", a, b, c),
        epilogue_maps=maps(c, c, bias, c),
        parallel=", ".join(['"parallel"'] * len(c)),
        rows=len(c) - 2,
        columns=len(c) - 1,
        last="arith.negf %z : f32" if result == "f32" else f"arith.truncf %z : f32 to {result}",
    )


def case(seed, small):
    """A program, its arguments and its tuning. A `small` one has few threads to interpret."""
    pick, numbers = random.Random(seed), np.random.default_rng(seed)
    sizes = {"b": 2, "m": pick.choice([56, 64, 136, 264]), "n": pick.choice([8, 64, 136, 264])}
    sizes["k"] = pick.choice([8, 64, 72, 200, 520])
    batch = pick.choice(["", "b"])
    tile, stages = pick.choice(CHOICES).tile, pick.choice([None, 1, 2, 3])
    kernel = pick.choice([None, *KERNELS[1:]])
    if small:
        sizes, batch = {"m": 56, "n": 72, "k": 136}, ""
        tile, stages, kernel = (64 << seed % 2, 128, 64), 2, KERNELS[-1 - seed % 2]

    def layout(letters, batch):
        first, last = pick.sample(letters, 2)
        return pick.choice([batch + first, first + batch]) + last

    c, element = batch + "mn", pick.choice(["f16", "bf16"])
    bias = pick.choice(["", "m", "n", c, c[::-1]])
    layouts = layout("mk", batch), layout("kn", pick.choice([batch, ""])), c, bias
    dynamic = [each for each in sizes if pick.random() < 0.2]
    result, start = pick.choice([element, "f32"]), pick.choice(["%zeros", "%c"])
    arguments = [
        numbers.integers(-3, 4, [sizes[each] for each in letters]).astype(DTYPES[type])
        for letters, type in zip(layouts, (element, element, "f32", "f32"), strict=True)
    ]
    text = program(sizes, layouts, dynamic, element, result, start)
    return text, arguments, Tuning(tile, None, stages, kernel)


def prepared(text, tuning):
    compilation = api.prepare(terrace.parse(text), api.Options("cuda-sim", arch="sm_90"))
    compilation.context.tuning = tuning
    return compilation


def assembly_faults(compilation):
    kernels = [k.ptx for k in binary.kernels_of(compilation.module).values() if "wgmma" in k.ptx]
    if not kernels:
        yield "no kernel uses wgmma"
    for ptx in kernels:
        cubin = ptxas.assemble(ptx, "sm_90")
        yield from cubin.warnings
        if cubin.spill_bytes:
            yield f"{cubin.spill_bytes} bytes of spills"
        if "setmaxnreg" in ptx and cubin.registers != 168:
            yield f"a block starts with {cubin.registers} registers a thread, and hands round 168"


class Interpreting(Observer):
    def __init__(self, arguments):
        self.arguments, self.results = arguments, {}

    def after(self, step, module, seconds):
        if step.name in ("map-to-threads", "specialize-warps"):
            machine = interpreter.Interpreter(terrace.parse(str(module)))
            self.results[f"after --{step.name}"] = machine.call("main", self.arguments)[0]


def program_faults(seed, interpreted):
    (text, arguments, tuning), judge = case(seed, interpreted), Judge(find_mlir_opt())
    compilation, stages = prepared(text, tuning), Interpreting(arguments)
    compilation.lower([judge, stages] if interpreted else [judge], verify_each=True)
    yield from judge.complaints
    yield from assembly_faults(compilation)
    want = terrace.compile(terrace.parse(text), target="reference")(*arguments)
    results = stages.results | {"in the simulator": compilation.link()(*arguments)}
    for where, got in results.items():
        if not np.array_equal(got, want):
            yield f"the result {where} is wrong"


def choice_faults(tuning):
    sizes, layouts = dict.fromkeys("mnk", 4096), ("mk", "kn", "mn", "n")
    compilation = prepared(program(sizes, layouts, "", "bf16", "bf16", "%zeros"), tuning)
    compilation.lower()
    yield from assembly_faults(compilation)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--programs", type=int, default=8)
    parser.add_argument("--interpreted", type=int, default=1)
    parser.add_argument("--every-choice", action="store_true", help="not just one for each tile")
    options, failed = parser.parse_args(), 0
    checks = {
        f"seed {options.first + i}": program_faults(options.first + i, i < options.interpreted)
        for i in range(options.programs)
    }
    choices = CHOICES if options.every_choice else {c.tile[:2]: c for c in CHOICES}.values()
    checks |= {str(each): choice_faults(each) for each in choices}
    for name, found in checks.items():
        try:
            faults = list(found)
        except terrace.Error as error:
            faults = [str(error)]
        for fault in faults:
            print(f"{name}: {fault}", flush=True)
        failed += bool(faults)
    print(f"sm_90: {len(checks) - failed} of {len(checks)} ok")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
