"""Plain Triton matmuls, which the GPU benchmark times and the simulator's tests run."""

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.tools.tensor_descriptor import TensorDescriptor


@triton.jit
def matmul(a, b, c, m, n, k, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr):
    """c = a @ b, all row-major. The grid counts tiles of rows, and of columns."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    terms = tl.arange(0, DEPTH)
    left, right = a + rows * k + terms[None, :], b + terms[:, None] * n + columns
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for done in range(0, k, DEPTH):
        x = tl.load(left, (rows < m) & (terms[None, :] < k - done), 0.0)
        y = tl.load(right, (terms[:, None] < k - done) & (columns < n), 0.0)
        total = tl.dot(x, y, total)
        left, right = left + DEPTH, right + DEPTH * n
    tl.store(c + rows * n + columns, total.to(c.dtype.element_ty), (rows < m) & (columns < n))


@triton.jit
def through_maps(
    a,
    b,
    c,
    k,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    FORM: tl.constexpr,
):
    """c = a @ b, through tensor maps. `FORM` may transpose both inputs, or double `a` first.

    Doubling takes `a` through registers.
    """
    row, column = tl.program_id(0) * ROWS, tl.program_id(1) * COLUMNS
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for done in range(0, k, DEPTH):
        if FORM == "transposed":
            x, y = a.load([done, row]).T, b.load([column, done]).T
        else:
            x, y = a.load([row, done]), b.load([done, column])
        if FORM == "doubled":
            x = x + x
        total = tl.dot(x, y, total)
    c.store([row, column], total.to(c.dtype))


def boxes(tile: tuple[int, int, int], form: str) -> list[list[int]]:
    """The tiles that `through_maps` takes of its three arrays."""
    rows, columns, depth = tile
    step = -1 if form == "transposed" else 1
    return [[rows, depth][::step], [depth, columns][::step], [rows, columns]]


def ahead_of_time_with_maps(
    element: str, tile: tuple[int, int, int], warps: int, stages: int, form: str = "plain"
):
    """Compile `through_maps` for sm_90 with no GPU."""
    fixed = dict(zip(("ROWS", "COLUMNS", "DEPTH", "FORM"), (*tile, form), strict=True))
    maps = [f"tensordesc<{element}{box}>" for box in boxes(tile, form)]
    types = dict(zip("abck", [*maps, "i32"], strict=True)) | dict.fromkeys(fixed, "constexpr")
    options = {"num_warps": warps, "num_stages": stages}
    return triton.compile(ASTSource(through_maps, types, fixed), GPUTarget("cuda", 90, 32), options)


def ahead_of_time(
    element: str, tile: tuple[int, int, int], warps: int, stages: int, arch: int = 80
):
    """Compile `matmul` with no GPU, for `n` and `k` that are multiples of 16."""
    sizes = dict(zip(("ROWS", "COLUMNS", "DEPTH"), tile, strict=True))
    types = dict.fromkeys("abc", f"*{element}") | dict.fromkeys("mnk", "i32")
    aligned = {(index,): [["tt.divisibility", 16]] for index in (0, 1, 2, 4, 5)}
    source = ASTSource(matmul, types | dict.fromkeys(sizes, "constexpr"), sizes, aligned)
    options = {"num_warps": warps, "num_stages": stages}
    return triton.compile(source, GPUTarget("cuda", arch, 32), options)


def multiply(a, b, tile: tuple[int, int, int], warps: tuple[int, int], stages: int):
    """The product of two of PyTorch's tensors on a GPU."""
    (m, k), n = a.shape, b.shape[1]
    c, grid = a.new_empty((m, n)), (triton.cdiv(m, tile[0]), triton.cdiv(n, tile[1]))
    matmul[grid](a, b, c, m, n, k, *tile, num_warps=warps[0] * warps[1], num_stages=stages)
    return c


def multiply_through_maps(a, b, tile: tuple[int, int, int], warps: tuple[int, int], stages: int):
    """As `multiply`, on sm_90, for rows that are multiples of 16 bytes."""
    (m, k), n = a.shape, b.shape[1]
    c, grid = a.new_empty((m, n)), (triton.cdiv(m, tile[0]), triton.cdiv(n, tile[1]))
    maps = map(TensorDescriptor.from_tensor, (a, b, c), boxes(tile, "plain"))
    through_maps[grid](*maps, k, *tile, "plain", num_warps=warps[0] * warps[1], num_stages=stages)
    return c
