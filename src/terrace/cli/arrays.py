"""A call's arrays: read from and written to `.npz` files, made up, and summed up in a line.

The files name them `arg0`, `arg1`, ... and `result0`, ..., and hold bf16 as its uint16 bits.
"""

import argparse
import io
import re
import sys
from collections.abc import Generator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.npyio import NpzFile

from terrace.comparison import Array, describe
from terrace.errors import ExecutionError, InputError
from terrace.files import replacing
from terrace.ir.types import DYNAMIC
from terrace.parameter import Parameter
from terrace.signature import Signature

_SHOWN = 6


def read(path: Path) -> dict[str, Array]:
    fix = "write it with numpy.savez(path, arg0=..., arg1=...)"
    try:
        with path.open("rb") as stream:
            seekable = stream if stream.seekable() else io.BytesIO(stream.read())
            with NpzFile(seekable, allow_pickle=False) as archive:
                members: dict[str, Any] = dict(archive)
    except MemoryError:
        raise
    except Exception as error:  # Damage shows as an error of zipfile, zlib, ast or NumPy.
        if isinstance(error, OSError) and error.filename:
            raise InputError(
                f"cannot read {path}: {error.strerror}", fix="check the path"
            ) from None
        raise InputError(f"{path} is not an .npz file of numbers: {error}", fix=fix) from None
    return {name: array for name, array in members.items() if isinstance(array, np.ndarray)}


def numbered(arrays: Mapping[str, Array], prefix: str, count: int, path: Path) -> list[Array]:
    """The arrays `prefix0` and so on, of which there must be exactly `count`."""
    wanted = [f"{prefix}{index}" for index in range(count)]
    missing = [name for name in wanted if name not in arrays]
    spare = [n for n in arrays if re.fullmatch(rf"{prefix}\d+", n) and n not in wanted]
    if missing or spare:
        problem = f"has no array {missing[0]}" if missing else f"has the spare array {spare[0]}"
        raise InputError(
            f"{path} {problem}: it holds {', '.join(arrays) or 'nothing'},"
            f" and the function needs {', '.join(wanted) or 'none'}",
            fix=f"name the arrays, as in numpy.savez(path, {prefix}0=x, {prefix}1=y)",
        )
    return [arrays[name] for name in wanted]


def like(stored: Array, model: Array) -> Array:
    """A stored array with the dtype of `model`, if it is only another spelling of that."""
    stored = stored.astype(stored.dtype.newbyteorder("="), copy=False)
    is_bits = stored.dtype.kind == "u" and stored.itemsize == model.itemsize
    return stored.view(model.dtype) if is_bits and model.dtype.kind in "iV" else stored


def write(path: Path, arrays: Mapping[str, Array]) -> None:
    stored: dict[str, Any] = {
        name: array.view(np.uint16) if array.dtype.name == "bfloat16" else array
        for name, array in arrays.items()
    }
    with replacing(path) as stream:
        np.savez(stream, **stored)


def _random(parameter: Parameter, size: int, generator: np.random.Generator) -> Array:
    declared = (DYNAMIC,) if parameter.shape is None else parameter.shape
    shape = [size if extent == DYNAMIC else extent for extent in declared]
    try:
        if parameter.dtype.kind in "biu":  # 0 and 1 serve as indices too.
            return np.asarray(generator.integers(0, 2, shape, np.int8), parameter.dtype)
        return np.asarray(generator.standard_normal(shape), parameter.dtype)
    except (MemoryError, ValueError):
        raise parameter.error("that does not fit in memory", "make it smaller") from None


@contextmanager
def inputs(signature: Signature, options: argparse.Namespace) -> Generator[list[Array]]:
    """The arguments that a command line asks for. A fault inside says if they were made up."""
    parameters = signature.parameters
    if options.inputs:
        given = numbered(read(options.inputs), "arg", len(parameters), options.inputs)
        yield signature.bind(given)[0]
        return
    if not parameters:
        yield []
        return
    generator = np.random.default_rng(options.seed)
    made = [_random(parameter, options.size, generator) for parameter in parameters]
    is_dynamic = any(p.shape is None or DYNAMIC in p.shape for p in parameters)
    sizes = f", with {options.size} for each dynamic size" if is_dynamic else ""
    print(f"note: using random inputs (seed {options.seed}{sizes})", file=sys.stderr)
    try:
        yield made
    except ExecutionError as fault:
        fix = "random inputs may not suit this program: give real ones with --inputs"
        raise ExecutionError(fault.message, fault.location, fault.fix or fix, fault.notes) from None


def as_list(returned: Array | tuple[Array, ...]) -> Sequence[Array]:
    return returned if isinstance(returned, tuple) else (returned,)


def summary(array: Array) -> str:
    """The type, the first elements and, if there are more, the range."""

    def text(number: Any) -> str:
        return str(number) if array.dtype.kind in "biuc" else f"{float(number):.6g}"

    first = " ".join(map(text, array.flat[:_SHOWN]))
    if array.size <= _SHOWN or array.dtype.kind == "c":
        return f"{describe(array)} {first}{' ...' * (array.size > _SHOWN)}".rstrip()
    with np.errstate(all="ignore"):
        numbers = array[array == array]
        facts = [f"min {text(numbers.min())}, max {text(numbers.max())}"] if numbers.size else []
    facts += [f"{array.size - numbers.size} NaN"] if numbers.size < array.size else []
    return f"{describe(array)} {first} ... ({', '.join(facts)})"
