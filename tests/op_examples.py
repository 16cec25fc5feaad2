"""Programs that between them hold every op: the files in dialects/examples, and families' rows."""

from pathlib import Path

from terrace.dialects import arith, index, linalg, math
from terrace.dialects.linalg import bodies, named


def function(arguments, lines, result=""):
    """It returns `%r`, if it is given that value's type."""
    body = "\n".join([*lines, f"return %r : {result}" if result else "return"])
    return f"func.func @f({arguments}) -> ({result}) {{\n{body}\n}}"


def scalar_rows():
    lines = []
    for name, kind in (arith.dialect.ops | math.dialect.ops | index.dialect.ops).items():
        if issubclass(kind, index.Binary):
            lines.append(f"{name} %index, %index")
        elif issubclass(kind, arith.Unary | arith.Binary | math.Classification):
            type = "f32" if kind.numbers is arith.FLOATS else "i32"
            lines.append(f"{name} {', '.join([f'%{type}'] * len(kind.schema.operands))} : {type}")
    numbered = [f"%{n} = {line}" for n, line in enumerate(lines)]
    return function("%f32: f32, %i32: i32, %index: index", numbered)


def named_row(name, kind):
    """The op on tensors of dynamic sizes, with strides and dilations that all differ."""
    attributes = ""
    if issubclass(kind, named.Pointwise):
        types = ["tensor<?xi32>" if "unsigned" in name else "tensor<?xf32>"] * (kind.arity + 1)
        types[0] = "tensor<?xi1>" if kind.computes == (bodies.elementwise("select"),) else types[0]
    else:
        operands = kind.indexing.partition("|")[0].replace("->", ",").split(",")
        element = "i32" if "unsigned" in name or ",," in kind.indexing else "f32"
        types = [f"tensor<{'?x' * len(each)}{element}>" if each else element for each in operands]
        types[-1] = f"tensor<{'?x' * len(operands[-1])}{element}>"
        if name == "linalg.fill_rng_2d":
            types[:3] = "f64", "f64", "i32"
        if issubclass(kind, named.Windowed):
            rank = sum(letter.isupper() for letter in operands[1])
            strides, dilations = (
                f"dense<{x[:rank]}> : tensor<{rank}xi64>" for x in ([2, 3, 4], [5, 6, 7])
            )
            attributes = f"{{strides = {strides}, dilations = {dilations}}}"
    names = [f"%x{i}" for i in range(len(types))]
    line = (
        f"%r = {name} {attributes} ins({', '.join(names[:-1])} : {', '.join(types[:-1])})"
        f" outs({names[-1]} : {types[-1]}) -> {types[-1]}"
    )
    return function(", ".join(map("{}: {}".format, names, types)), [line], types[-1])


NAMED_ROWS = {
    name: named_row(name, kind)
    for name, kind in linalg.dialect.ops.items()
    if issubclass(kind, named.Named) and (kind.indexing or issubclass(kind, named.Pointwise))
}
EXAMPLES = {
    **{
        p.stem: p.read_text()
        for p in sorted(Path(__file__).parent.glob("dialects/examples/*.mlir"))
    },
    "scalar rows": scalar_rows(),
    "named rows": "\n".join(f"module {{\n{text}\n}}" for text in NAMED_ROWS.values()),
}
