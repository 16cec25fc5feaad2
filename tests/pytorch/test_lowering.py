"""What PyTorch's samples of float32 leave out: special values, ties and the other types."""

import math

import pytest
from torch_checks import agrees, fresh, torch  # noqa: F401

F = torch.nn.functional

SPECIAL = [
    0.0,
    -0.0,
    0.1,
    0.5,
    1.0,
    -1.0,
    1.5,
    -2.5,
    3.0,
    100.0,
    -1e20,
    math.inf,
    -math.inf,
    math.nan,
]

UNARY = """abs neg relu exp expm1 exp2 log log2 log10 log1p sqrt rsqrt sin cos tan asin acos atan
    sinh cosh tanh asinh acosh atanh erf erfc sigmoid floor ceil round trunc sign signbit isinf
    reciprocal logical_not"""
BINARY = """add sub mul div remainder fmod floor_divide maximum minimum fmax fmin pow atan2 hypot
    copysign eq ne lt le gt ge logical_and logical_or logical_xor"""
INTEGER = """add sub mul div remainder fmod floor_divide maximum minimum eq lt ge bitwise_and
    bitwise_or bitwise_xor"""


def applying(names):
    functions = {name: getattr(torch, name) for name in names.split()}
    return lambda *operands: {name: each(*operands) for name, each in functions.items()}


def test_functions_of_special_values():
    unary, binary, x = applying(UNARY), applying(BINARY), torch.tensor(SPECIAL)
    y = torch.tensor([number for number in SPECIAL if number != -1e20])
    agrees(lambda x, y: (unary(x), binary(y[:, None], y), x**0.5, x.clamp(-1, 1)), (x, y))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int64])
def test_integers_wrap_and_round_as_in_pytorch(dtype):
    x, binary = torch.tensor([1, 2, 7, -7, 100, -100, 127, -127]).to(dtype), applying(INTEGER)

    def function(x):
        ordered = x.sort(descending=True)[0], x.amax(), x.argmin(), x.cumsum(0), x.sum()
        return binary(x[:, None], x), ordered, ~x, x.abs(), x * 0.5, x > 2.5, x.half(), x**2

    agrees(function, (x,))


def test_booleans():
    def function(x, y):
        return x + y, x * y, ~x, x ^ y, x > y, x.sum(), x.all(), torch.where(x, y, 2.5), x.amax()

    agrees(function, (torch.tensor([0, 0, 1, 1]).bool(), torch.tensor([0, 1, 0, 1]).bool()))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_halves_are_summed_in_float32_and_compared_as_halves(dtype):
    def function(x, long):
        return F.gelu(x @ x.t()).softmax(-1), long.sum(), long == 0.1, long[None] @ long[:, None]

    x, long = torch.randn(4, 8, dtype=dtype), torch.full((3000,), 0.1, dtype=dtype)
    agrees(function, (x, long), tolerance=2e-2)


def test_nan_and_ties_in_orderings():
    def function(x):
        pooled = F.max_pool2d(x[None], 2, 1)
        return x.max(1), x.min(0), x.argmax(), x.sort(stable=True), x.topk(2)[0], pooled

    nan, inf = math.nan, math.inf
    agrees(function, (torch.tensor([[1, 3, 3, 1], [2, nan, 9, nan], [-inf, -inf, -inf, -inf]]),))


def test_attention_with_shared_heads_a_scale_and_a_row_that_sees_nothing():
    def function(q, k, mask):
        return F.scaled_dot_product_attention(q, k, k + 1, mask, scale=0.3, enable_gqa=True)

    mask = torch.rand(3, 5) > 0.3
    mask[1] = False
    agrees(function, (torch.randn(2, 4, 3, 8), torch.randn(2, 2, 5, 8), mask))


def test_indexing_and_slices_of_dynamic_sizes():
    def function(x, i):
        y = x.clone()
        y[i, :, i] = x[0, :, 0]
        y[x > 1] = 0
        z = x.index_put((i,), x[1], accumulate=True)
        views = x[-2:, 1::2], x[:, -100:3], x.reshape(x.shape[2], -1), x.repeat(2, 1, 1, 2)
        z = F.pad(z, (-1, 2, 1, -2), value=3)
        return y, z, x[i[:, None], :, i], x[:, i], [view + 1 for view in views]

    calls = [
        (torch.randn(shape), torch.tensor(i))
        for shape, i in [((3, 4, 5), [-1, 0]), ((7, 6, 4), [1, -2, 3])]
    ]
    agrees(function, *calls, dynamic=True)


@pytest.mark.parametrize("padded", [False, True])
def test_the_fused_encoder_layer(padded):
    options = {"norm_first": padded, "activation": "gelu" if padded else "relu"}
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, **options).eval()
    masks = {"src_mask": torch.ones(3, 3).triu(1).bool()}
    if padded:
        masks = {"src_key_padding_mask": torch.tensor([[0, 0, 1], [1, 1, 1]]).bool()}
    agrees(lambda x: layer(x, **masks), (torch.randn(2, 3, 8),))


def test_a_number_or_a_tensor_of_rank_0_is_rounded_only_where_pytorch_rounds_it():
    def function(halves, bytes, large):
        rests = halves.fmod(0.1), halves % 0.1, bytes % -3, bytes.char() % 200
        return rests, halves * large, halves * 1000 / large

    halves, bytes = torch.tensor([0.001, -0.003, 0.5]).half(), torch.tensor([0, 44, 255]).byte()
    agrees(function, (halves, bytes, torch.tensor(1e5)))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.float64, 1e-14)])
def test_gelu_by_tanh_is_as_exact_as_its_type(dtype, tolerance):
    x = torch.tensor(SPECIAL, dtype=dtype)
    agrees(lambda x: F.gelu(x, approximate="tanh"), (x,), tolerance=tolerance)


def test_scattered_halves_are_summed_in_float32():
    def function(ones, at):
        return ones.new_zeros(2, 32).index_add(0, at, ones), ones[0].scatter_add(0, at, ones[:, 0])

    agrees(function, (torch.ones(400, 32).bfloat16(), torch.zeros(400, dtype=torch.int64)))


@pytest.mark.parametrize("scale", [-0.5, 0.0])
def test_causal_attention_with_a_scale_that_is_not_positive(scale):
    def function(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale)

    q, k, v = torch.randn(3, 1, 2, 5, 8)
    scores = (q @ k.mT * scale).masked_fill(torch.ones(5, 5).triu(1).bool(), -math.inf)
    got = torch.compile(function, backend="terrace")(q, k, v)
    torch.testing.assert_close(got, scores.softmax(-1) @ v)
