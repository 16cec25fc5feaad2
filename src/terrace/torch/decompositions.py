"""How the ops that have no lowering are written in terms of those that have.

Most are PyTorch's own decompositions. Each one here returns `NotImplemented` to leave its op be.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph

from terrace.errors import UnsupportedError
from terrace.torch import internals, nodes, scalars
from terrace.torch.lowering import is_supported

Decomposition = Callable[..., Any]
D = TypeVar("D", bound=Decomposition)

aten: Any = torch.ops.aten

_BORROWED = """
    _adaptive_avg_pool2d _batch_norm_no_update _batch_norm_with_update_functional _euclidean_dist
    _log_softmax _native_batch_norm_legit _native_batch_norm_legit_functional
    _native_batch_norm_legit_no_training _softmax addmv elu grid_sampler_2d hardtanh leaky_relu
    linalg_vector_norm logsumexp native_batch_norm native_layer_norm
    reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d
    replication_pad3d upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_nearest1d
    upsample_nearest2d upsample_nearest3d upsample_trilinear3d _upsample_nearest_exact1d
    all aminmax dist frac softplus std std_mean addr
    _upsample_nearest_exact2d _upsample_nearest_exact3d
"""
"""The ops outside PyTorch's core set of decompositions for which we take PyTorch's too."""

_OWN: dict[Any, Decomposition] = {}


def table_for(graph: Graph) -> dict[Any, Decomposition]:
    """Tracing with it raises `UnsupportedError` where PyTorch would change what `graph` means."""
    if any("unfold_backward" in nodes.op_name(node.target) for node in graph.nodes):
        return dict(_table())
    return _table() | {aten.unfold_backward.default: _refuse_write_through_windows}


def _refuse_write_through_windows(*_: Any) -> NoReturn:
    """PyTorch traces such a write as `unfold_backward`, which zeroes all that no window covers."""
    raise UnsupportedError(
        "cannot compile a write through the view that aten.unfold gives",
        fix="write to slices of the tensor, or to a copy of its windows",
    )


@functools.cache
def _table() -> dict[Any, Decomposition]:
    def is_wanted(op: Any) -> bool:
        # Decomposed, a random op would draw other numbers.
        is_random = torch.Tag.nondeterministic_seeded in op.tags and not internals.is_composite(op)
        return not is_random and not is_supported(op)

    found = internals.decompositions([getattr(aten, name) for name in _BORROWED.split()])
    return {op: each for op, each in found.items() if nodes.schema(op) and is_wanted(op)} | _OWN


def _decomposes(*ops: Any) -> Callable[[D], D]:
    def register(decomposition: D) -> D:
        _OWN.update(dict.fromkeys(ops, decomposition))
        return decomposition

    return register


def _is_real(*operands: Any) -> bool:
    return not any(
        x.is_complex() if isinstance(x, Tensor) else isinstance(x, complex) for x in operands
    )


def _wide(x: Tensor) -> Tensor:
    return x.to(scalars.widened(x.dtype))


@_decomposes(aten.split_with_sizes.default)
def split(x: Tensor, sizes: Sequence[int], dim: int = 0) -> list[Tensor]:
    parts, start = list[Tensor](), 0
    for size in sizes:
        parts.append(aten.slice(x, dim, start, start + size))
        start = start + size
    return parts


@_decomposes(aten.addmm.default)
def addmm(bias: Tensor, x: Tensor, y: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    product = _wide(x) @ _wide(y)
    product = product if alpha == 1 else product * alpha
    return (product if beta == 0 else product + (bias if beta == 1 else bias * beta)).to(x.dtype)


@_decomposes(aten.mm.default, aten.bmm.default)
def product_of_nothing(x: Tensor, y: Tensor) -> Any:
    return x.new_zeros(*x.shape[:-1], y.shape[-1]) if nodes.shape(x)[-1] == 0 else NotImplemented


@_decomposes(aten._transformer_encoder_layer_fwd.default)
def encoder_layer(x: Tensor, width: int, heads: int, *parts: Any) -> Any:
    """What `nn.TransformerEncoderLayer` calls for inference. A mask hides where it is not zero."""
    qkv, projection, (uses_gelu, norms_first, epsilon) = parts[:2], parts[2:4], parts[4:7]
    norms, up, down = (parts[7:9], parts[9:11]), parts[11:13], parts[13:15]
    mask, kind = (*parts[15:], None, None)[:2]
    if x.is_nested or x.ndim != 3:
        return NotImplemented

    def attend(x: Tensor) -> Tensor:
        split = F.linear(x, *qkv).view(*x.shape[:2], 3, heads, -1).permute(2, 0, 3, 1, 4)
        seen = None if mask is None else (mask[:, None, None] if kind == 1 else mask) == 0
        mixed = F.scaled_dot_product_attention(split[0], split[1], split[2], seen)
        if seen is not None:
            mixed = torch.where(seen.any(-1, keepdim=True), mixed, math.nan)
        return F.linear(mixed.transpose(1, 2).reshape(x.shape), *projection)

    def feed(x: Tensor) -> Tensor:
        return F.linear((F.gelu if uses_gelu else F.relu)(F.linear(x, *up)), *down)

    for step, (scale, shift) in zip((attend, feed), norms, strict=True):
        norm = functools.partial(
            F.layer_norm, normalized_shape=[width], weight=scale, bias=shift, eps=epsilon
        )
        x = x + step(norm(x)) if norms_first else norm(x + step(x))
    return x


@_decomposes(aten.index_put.default)
def masked_put(x: Tensor, indices: Sequence[Any], value: Tensor, accumulate: bool = False) -> Any:
    """`x[mask] = number` needs no count of the mask."""
    mask = indices[-1]
    if accumulate or value.ndim or mask is None or mask.dtype is not torch.bool:
        return NotImplemented
    if any(index is not None for index in indices[:-1]):
        return NotImplemented
    mask = mask.reshape(*mask.shape, *[1] * (x.ndim - mask.ndim - len(indices) + 1))
    return aten.copy(x, torch.where(mask, value.to(x.dtype), x))


@_decomposes(aten.diagonal_scatter.default)
def diagonal_put(x: Tensor, new: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    steps = torch.arange(new.shape[-1], device=x.device)
    indices = [*[None] * (x.ndim - 2), steps + max(-offset, 0), steps + max(offset, 0)]
    written = aten.index_put(x.movedim((dim1, dim2), (-2, -1)), indices, new.to(x.dtype))
    return written.movedim((-2, -1), (dim1, dim2))


@_decomposes(aten.cumsum.default, aten.cumprod.default)
def scan_of_one(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Any:
    return NotImplemented if x.ndim else x.sum(dtype=dtype)


@_decomposes(aten.constant_pad_nd.default)
def pad_then_crop(x: Tensor, amounts: Sequence[int], value: float = 0) -> Any:
    """torch-mlir would hand a negative amount to `tensor.pad`, which has no meaning for it."""
    if not any(amount < 0 for amount in amounts):
        return NotImplemented
    x = aten.constant_pad_nd(x, [0 if amount < 0 else amount for amount in amounts], value)
    for position, amount in enumerate(amounts):
        if amount < 0:
            dim = -1 - position // 2
            x = x.narrow(dim, 0 if position % 2 else -amount, x.shape[dim] + amount)
    return x.clone()


@_decomposes(aten.reciprocal.default)
def reciprocal(x: Tensor) -> Tensor:
    return torch.div(1, x)


@_decomposes(aten.gelu.default)
def gelu(x: Tensor, *, approximate: str = "none") -> Any:
    """torch-mlir's form with `tanh` has the square root of 2 / pi to three digits only."""
    if approximate != "tanh":
        return NotImplemented
    y = _wide(x)
    return (0.5 * y * (1 + (math.sqrt(2 / math.pi) * (y + 0.044715 * (y * y * y))).tanh())).to(
        x.dtype
    )


@_decomposes(aten.isnan.default)
def isnan(x: Tensor) -> Tensor:
    return x != x


@_decomposes(aten.isinf.default)
def isinf(x: Tensor) -> Any:
    return x.abs() == math.inf if _is_real(x) else NotImplemented


@_decomposes(aten.sign.default)
def sign(x: Tensor) -> Tensor:
    return x.clone() if x.dtype is torch.bool else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@_decomposes(aten.signbit.default)
def signbit(x: Tensor) -> Tensor:
    return (torch.ones_like(x).copysign(x) if x.is_floating_point() else x) < 0


@_decomposes(aten.hypot.default)
def hypot(x: Tensor, y: Tensor) -> Any:
    """In float64, where no square of a narrower float overflows."""
    if (dtype := torch.result_type(x, y)) not in (torch.float32, *scalars.HALVES):
        return NotImplemented
    length = (x.double().square() + y.double().square()).sqrt()
    return torch.where(x.isinf() | y.isinf(), math.inf, length).to(dtype)


@_decomposes(aten.fmax.default)
def fmax(x: Tensor, y: Tensor) -> Tensor:
    return torch.where((x > y) | (y != y), x, y)


@_decomposes(aten.fmin.default)
def fmin(x: Tensor, y: Tensor) -> Tensor:
    return torch.where((x < y) | (y != y), x, y)


@_decomposes(aten.floor.default, aten.ceil.default, aten.round.default, aten.trunc.default)
def round_integers(x: Tensor) -> Any:
    return NotImplemented if x.is_floating_point() else x.clone()


@_decomposes(aten.pow.Tensor_Scalar)
def power(x: Tensor, exponent: float) -> Any:
    """The exponents for which PyTorch, too, calls no `pow`."""
    if type(exponent) not in (int, float) or not _is_real(x):
        return NotImplemented
    dtype = torch.result_type(x, exponent)
    forms: dict[float, Callable[[Tensor], Tensor]] = {
        1: torch.clone,
        2: lambda x: x * x,
        3: lambda x: x * x * x,
    }
    if dtype.is_floating_point:
        forms |= {0.5: torch.sqrt, -0.5: torch.rsqrt, -1: reciprocal, -2: lambda x: 1 / (x * x)}
    return forms[exponent](_wide(x.to(dtype))).to(dtype) if exponent in forms else NotImplemented


@_decomposes(aten.remainder.Tensor, aten.remainder.Scalar)
def remainder(x: Tensor, y: Any) -> Tensor:
    rest = torch.fmod(x, y)
    y = y.to(rest.dtype) if isinstance(y, Tensor) else rest.new_full((), y)  # It may wrap.
    return torch.where((rest != 0) & ((rest < 0) != (y < 0)), rest + y, rest)


@_decomposes(aten.floor_divide.default)
def floor_divide(x: Tensor, y: Any) -> Tensor:
    return torch.div(x, y, rounding_mode="floor")


@_decomposes(aten.clamp.default, aten.clamp.Tensor)
def clamp(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    for bound, choose in ((min, torch.maximum), (max, torch.minimum)):
        if bound is not None:
            dtype = torch.result_type(x, bound)
            x = choose(
                x, bound if isinstance(bound, Tensor) else x.new_full((), bound, dtype=dtype)
            )
    return x


def _count(x: Tensor, dims: Sequence[int] | None) -> int:
    return math.prod(x.shape[dim] for dim in dims) if dims and x.ndim else x.numel()


@_decomposes(aten.mean.default, aten.mean.dim)
def mean(
    x: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    x = x.to(dtype or x.dtype)
    return (_wide(x).sum(dim, keepdim) / _count(x, dim)).to(x.dtype)


@_decomposes(aten.var_mean.correction)
def var_mean(
    x: Tensor, dim: Any = None, *, correction: float | None = None, keepdim: bool = False
) -> Any:
    if not _is_real(x):
        return NotImplemented
    centre = mean(_wide(x), dim, keepdim=True)
    apart = _wide(x) - centre
    freedom = _count(x, dim) - (1 if correction is None else correction)
    variance = (apart * apart).sum(dim, keepdim) / x.new_full((), freedom, dtype=apart.dtype).relu()
    return variance.to(x.dtype), centre.reshape(variance.shape).to(x.dtype)


@_decomposes(aten.var.correction)
def var(x: Tensor, *arguments: Any, **keywords: Any) -> Any:
    return var_mean(x, *arguments, **keywords)[0] if _is_real(x) else NotImplemented


@_decomposes(aten.native_group_norm.default)
def group_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, *sizes_and_epsilon: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """PyTorch's own calls `as_strided`, which an exported program cannot leave to PyTorch."""
    batch, channels, points, groups, epsilon = sizes_and_epsilon
    split = _wide(x).reshape(batch, groups, channels // groups, points)
    variance, centre = var_mean(split, [2, 3], correction=0, keepdim=True)
    scale = (variance + epsilon).rsqrt()
    y = ((split - centre) * scale).reshape(x.shape)
    along_channels = [channels, *[1] * (x.ndim - 2)]
    y = y if weight is None else y * weight.reshape(along_channels)
    y = y if bias is None else y + bias.reshape(along_channels)
    return y.to(x.dtype), centre[..., 0, 0].to(x.dtype), scale[..., 0, 0].to(x.dtype)


def _extreme(reduce: Decomposition, x: Tensor, dim: int, keepdim: bool = False) -> Any:
    """The best value and its first position. A NaN beats all else."""
    if not x.ndim:
        return x.clone(), torch.zeros_like(x, dtype=torch.int64)
    best, count = reduce(x, dim, True), x.shape[dim]
    positions = torch.arange(count, device=x.device).view(-1, *[1] * (x.ndim - 1 - dim % x.ndim))
    first = torch.where((x == best) | (x != x), positions, count).amin(dim, keepdim)
    return best if keepdim else best.squeeze(dim), first


def _position(reduce: Decomposition, x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    if dim is not None:
        return _extreme(reduce, x, dim, keepdim)[1]
    first = _extreme(reduce, x.reshape(-1), 0)[1]
    return first.reshape([1] * x.ndim) if keepdim else first


def _pool_one(op: Any, rank: int, x: Tensor, *arguments: Any, **keywords: Any) -> Any:
    """torch-mlir pools only batches."""
    if x.ndim == rank:
        return NotImplemented
    found = op(x[None], *arguments, **keywords)
    return found[0] if isinstance(found, Tensor) else tuple(each[0] for each in found)


for _rank in (2, 3):
    for _name in (f"avg_pool{_rank}d", f"max_pool{_rank}d_with_indices"):
        _op = getattr(aten, _name).default
        _OWN[_op] = functools.partial(_pool_one, _op, _rank + 2)
_OWN[aten.max.dim] = functools.partial(_extreme, torch.amax)
_OWN[aten.min.dim] = functools.partial(_extreme, torch.amin)
_OWN[aten.argmax.default] = functools.partial(_position, torch.amax)
_OWN[aten.argmin.default] = functools.partial(_position, torch.amin)
