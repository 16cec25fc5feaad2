"""Short ways to write launches in tests."""

import re

_LAUNCH = re.compile(r"LAUNCH(\d?)(?:\(([^;)]*);([^)]*)\))?")


def expand(text):
    """Spell out `LAUNCH(%grid; %x, %y)`. Sizes left out are `%c1`; `LAUNCH2` names `%tx2` etc."""

    def sizes(names, given, suffix):
        values = [*filter(None, map(str.strip, (given or "").split(","))), "%c1", "%c1", "%c1"]
        return ", ".join(f"%{names}{a}{suffix} = {v}" for a, v in zip("xyz", values, strict=False))

    def header(match):
        n, grid, block = match.groups()
        return (
            f"gpu.launch blocks(%bx{n}, %by{n}, %bz{n}) in ({sizes('g', grid, n)}) "
            f"threads(%tx{n}, %ty{n}, %tz{n}) in ({sizes('s', block, n)})"
        )

    return _LAUNCH.sub(header, text)


def main(arguments, body, before=""):
    """A module with `@main`, in which `%c0` to `%c4` and `%c8` are index constants."""
    constants = "".join(f"%c{n} = arith.constant {n} : index\n" for n in (0, 1, 2, 3, 4, 8))
    return expand(f"{before}\nfunc.func @main({arguments}) {{\n{constants}{body}\nreturn\n}}")


def names(values):
    return [value.name for value in values]
