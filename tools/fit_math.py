"""Fit the polynomials of terrace's vector math, and print them as a Python module.

    python tools/fit_math.py > src/terrace/backends/cpu/vecmath/polynomials.py

Each fit minimizes the largest relative error of the whole function, by Lawson's reweighted least
squares. Coefficients are rounded to f32 one at a time, and the others refitted to make up for it.
"""

import math

import numpy as np

POINTS = 2000
ROUNDS = 300


def nodes(low, high):
    """Chebyshev nodes. Their number is even, so that none is the middle of the interval."""
    return (low + high) / 2 - (high - low) / 2 * np.cos(np.pi * (np.arange(POINTS) + 0.5) / POINTS)


def minimax(columns, goal, scale):
    """The f32 coefficients c that minimize max |(columns @ c - goal) / scale(c)|, and that."""
    count = columns.shape[1]
    coefficients = np.zeros(count)
    weights = np.ones(POINTS)
    for fixed in range(count):
        rest = goal - columns[:, :fixed] @ coefficients[:fixed]
        for _ in range(ROUNDS):
            rows = np.sqrt(weights) / np.abs(scale(coefficients))
            free = columns[:, fixed:] * rows[:, None]
            norms = np.linalg.norm(free, axis=0)
            coefficients[fixed:] = np.linalg.lstsq(free / norms, rest * rows)[0] / norms
            weights *= np.abs((columns @ coefficients - goal) / scale(coefficients)) + 1e-30
            weights = weights / weights.max() + 1e-9
        coefficients[fixed] = np.float32(coefficients[fixed])
    return coefficients, np.abs((columns @ coefficients - goal) / scale(coefficients)).max()


def polynomial(x, value, leading, powers):
    """Fit value = leading + sum of c * x^power."""
    columns = np.stack([x**power for power in powers], axis=1)
    return minimax(columns, value - leading, lambda _: value)


def odd_rational(x, value, above, below):
    """Fit value = x P(x^2) / Q(x^2) with Q(0) = 1. Returns P, Q and the error."""
    even = np.stack([x ** (2 * power) for power in range(max(above, below) + 1)], axis=1)
    p_columns, q_columns = even[:, : above + 1] * x[:, None], even[:, 1 : below + 1]
    columns = np.hstack([p_columns, -value[:, None] * q_columns])
    fitted, error = minimax(columns, value, lambda c: value * (1 + q_columns @ c[above + 1 :]))
    return fitted[: above + 1], [1.0, *fitted[above + 1 :]], error


def saturation(p, q, start):
    """The first float from `start` on where the quotient reaches 1, with FMA and without."""
    x = (np.float32(start).view(np.int32) + np.arange(1 << 20, dtype=np.int32)).view(np.float32)

    def horner(coefficients, product_type):
        total = np.zeros_like(x)
        for c in reversed(coefficients):
            total = (total.astype(product_type) * (x * x) + np.float32(c)).astype(np.float32)
        return total

    reached = [x * horner(p, t) / horner(q, t) >= 1 for t in (np.float32, np.float64)]
    return x[reached[0] & reached[1]][0]


def show(name, coefficients):
    print(f"{name} = (")
    for coefficient in coefficients:
        print(f"    {np.float32(coefficient)!s},")
    print(")")


def main():
    print('"""Coefficients for `vecmath`, lowest power first. Written by tools/fit_math.py."""')
    r, half, t = nodes(-0.3467, 0.3467), nodes(-0.5, 0.5), nodes(0, 1)
    f, angle = nodes(math.sqrt(0.5) - 1, math.sqrt(2) - 1), nodes(0, 1.5709)
    for name, claim, (fitted, error) in [
        ("EXP", "exp(r) = 1 + r + r^2 P(r)", polynomial(r, np.exp(r), 1 + r, range(2, 7))),
        ("EXPM1", "expm1(r) = r + r^2 P(r)", polynomial(r, np.expm1(r), r, range(2, 8))),
        ("EXP2", "2^r = 1 + r P(r)", polynomial(half, np.exp2(half), 1, range(1, 7))),
        ("LOG1P", "log1p(f) = f + f^2 P(f)", polynomial(f, np.log1p(f), f, range(2, 11))),
        ("ATAN", "atan(t) = t + t^3 P(t^2)", polynomial(t, np.arctan(t), t, range(3, 19, 2))),
        ("SIN", "sin(r) = r + r^3 P(r^2)", polynomial(angle, np.sin(angle), angle, (3, 5, 7, 9))),
    ]:
        print(f"\n# {claim}, with a relative error of {error:.0e}.")
        show(name, fitted)
    for name, function, high, degrees in [
        ("tanh", np.tanh, 9.0, (4, 4)),
        ("erf", np.vectorize(math.erf), 3.92, (5, 5)),
    ]:
        x = nodes(0, high)
        above, below, error = odd_rational(x, function(x), *degrees)
        claim = f"{name}(x) = x P(x^2) / Q(x^2) up to {high}"
        print(f"\n# {claim}, with a relative error of {error:.0e}.")
        show(f"{name.upper()}_P", above)
        show(f"{name.upper()}_Q", below)
        print(f"{name.upper()}_LIMIT = {saturation(above, below, high)!s}")


if __name__ == "__main__":
    main()
