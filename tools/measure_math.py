"""Print the worst error of each f32 math function that approximates, as a Markdown table.

    python tools/measure_math.py [--stride N] [--target T] [--arch NAME] [FUNCTION...]

The sample is every Nth of the 2^32 bit patterns, and the right values are libm's in f64. A second
argument is a random number of moderate size, and now and then a whole one.
"""

import argparse

import numpy as np

import terrace

OWN = ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "tanh", "erf", "sin", "cos")
"""On the CPU these are terrace's own vector code, and so are the first three of the others."""
OTHERS = ("atan", "atan2", "powf", "rsqrt", "cbrt", "tan", "asin", "acos", "sinh", "cosh")
OTHERS += ("asinh", "acosh", "atanh", "erfc")
_BINARY = ("powf", "atan2")
_LARGEST_BATCH = 1 << 16


def compiled(name, element, batch, **options):
    type = f"tensor<{batch}x{element}>"
    text = f"""
    func.func @main(%x: {type}, %y: {type}) -> {type} {{
      %result = math.{name} {"%x, %y" if name in _BINARY else "%x"} : {type}
      return %result : {type}
    }}"""
    return terrace.compile(terrace.parse(text), threads=1, **options)


def ulps(got, exact):
    """Errors in units of the last place of f32. A wrong NaN, infinity or sign is infinite."""
    with np.errstate(all="ignore"):
        rounded = exact.astype(np.float32)
        unit = np.ldexp(1.0, np.maximum(np.frexp(exact)[1] - 24, -149))
        error = np.abs(got - exact) / np.where(exact == 0, 2.0**-149, unit)
    error = np.where(np.isfinite(rounded), error, np.where(got == rounded, 0, np.inf))
    error = np.where(np.isnan(got) | (np.signbit(got) != np.signbit(exact)), np.inf, error)
    return np.where(np.isnan(exact) & np.isnan(got), 0, error)


def worst_error(ours, exact, stride, batch):
    """With the first argument that gives it."""
    worst, step = (0.0, 0.0), stride * batch
    y = np.random.default_rng(0).standard_normal(batch, np.float32) * 3
    y[::4] = y[::4].round()
    for start in range(0, 1 << 32, step):
        x = np.arange(start, start + step, stride).astype(np.uint32).view(np.float32)
        with np.errstate(invalid="ignore"):
            x = np.where(np.isnan(x), np.float32(np.nan), x)  # MLIR has no signalling NaNs.
            errors = ulps(ours(x, y), exact(x.astype(np.float64), y.astype(np.float64)))
        worst = max(worst, (errors.max(), x[errors.argmax()]))
    return worst


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("functions", nargs="*", default=OWN + OTHERS)
    parser.add_argument("--stride", type=int, default=1021)
    parser.add_argument("--target", choices=["cpu", "cuda", "cuda-sim"], default="cpu")
    parser.add_argument("--arch")
    options = parser.parse_args()
    batch = min(_LARGEST_BATCH, -(-(1 << 32) // options.stride))
    print("| Function | Worst error (ULP) | At |\n| --- | --- | --- |")
    for name in options.functions:
        try:
            ours = compiled(name, "f32", batch, target=options.target, arch=options.arch)
        except terrace.Error as error:
            raise SystemExit(str(error)) from None
        error, where = worst_error(
            ours, compiled(name, "f64", batch, strict=True), options.stride, batch
        )
        print(f"| `{name}` | {error:.2f} | {where!s} |", flush=True)


if __name__ == "__main__":
    main()
