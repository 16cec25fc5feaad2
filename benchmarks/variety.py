"""Programs that terrace was not tuned for. Use with `--catalog benchmarks/variety.py`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn, randint, randn
from torch.export import Dim
from workload import Case, Workload, kernel, model

F64, F16, BF16 = torch.float64, torch.float16, torch.bfloat16


def matrices(
    fn: Callable[..., Any], count: int = 1, dtype: torch.dtype = torch.float32
) -> Workload:
    """`fn` of `count` matrices of one shape."""

    def build(m: int, n: int) -> Case:
        if dtype.is_floating_point:
            return kernel(fn, *(randn(m, n).to(dtype) for _ in range(count)))
        return kernel(fn, *(randint(-100, 100, (m, n), dtype=dtype) for _ in range(count)))

    return Workload("kernel", build, (2048, 1000), (19, 38))


def images(fn: Callable[[Tensor], Any]) -> Workload:
    """`fn` of a batch of images."""
    return Workload("kernel", lambda *s: kernel(fn, randn(s)), (4, 64, 56, 56), (2, 12, 10, 14))


def layer(
    make: Callable[[int], nn.Module], full: tuple[int, ...], tiny: tuple[int, ...]
) -> Workload:
    """A layer with embedded weights, made for the size of its input's second dimension."""
    return Workload(
        "kernel", lambda *s: model(make(s[1]), lambda net, x: net(x), randn(s)), full, tiny
    )


def image_layer(make: Callable[[int], nn.Module]) -> Workload:
    return layer(make, (2, 64, 56, 56), (2, 12, 11, 14))


def product(fn: Callable[[Tensor, Tensor], Tensor], dtype: torch.dtype = torch.float32) -> Workload:
    """`fn` of an M x K and a K x N matrix."""

    def build(m: int, k: int, n: int) -> Case:
        inputs = randn(m, k), randn(k, n)
        return kernel(fn, *((x if dtype.is_floating_point else 9 * x).to(dtype) for x in inputs))

    return Workload("kernel", build, (384, 512, 640), (13, 37, 21))


def indexed(fn: Callable[[Tensor, Tensor], Tensor]) -> Workload:
    """`fn` of a square table and a vector of as many indices into it."""

    def build(n: int) -> Case:
        return kernel(fn, randn(n, n), randint(n, (n,)))

    return Workload("kernel", build, (1500,), (23,))


def dynamic(fn: Callable[[Tensor], Any]) -> Workload:
    """`fn` of batch x sequence x features, the first two unknown until run time."""

    def build(*shape: int) -> Case:
        return kernel(fn, randn(shape), dynamic=({0: Dim("batch"), 1: Dim("sequence")},))

    return Workload("kernel", build, (8, 300, 256), (3, 11, 20))


def rotary(x: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    angles = torch.arange(x.shape[0])[:, None] * 10000 ** (-torch.arange(half) / half) / 64
    a, b = x[:, :half], x[:, half:]
    return torch.cat([a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()], 1)


def decode_attention(heads: int, groups: int, seq: int, dim: int) -> Case:
    """One new token against a cache whose heads are shared."""

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        k, v = (x.repeat_interleave(heads // groups, 1) for x in (k, v))
        return F.scaled_dot_product_attention(q, k, v)

    return kernel(attend, randn(1, heads, 1, dim), *(randn(1, groups, seq, dim) for _ in "kv"))


def quantized_linear(m: int, k: int, n: int) -> Case:
    inputs = randn(m, k), randint(-127, 128, (n, k), dtype=torch.int8), randn(n, 1) / 100
    return kernel(lambda x, w, scale: F.linear(x, w.float() * scale), *inputs)


def recurrent(cell: type[nn.LSTMCell | nn.GRUCell], steps: int, batch: int, width: int) -> Case:
    def unroll(net: nn.Module, xs: Tensor) -> Any:
        state = None
        for x in xs:
            state = net(x, state)
        return state

    return model(cell(width, width), unroll, randn(steps, batch, width))


def mobilenet_block(channels: int, side: int) -> Case:
    """An inverted residual with squeeze and excitation."""
    wide = 4 * channels

    def convolve(inputs: int, outputs: int, size: int, groups: int = 1) -> list[nn.Module]:
        conv = nn.Conv2d(inputs, outputs, size, padding=size // 2, groups=groups, bias=False)
        return [conv, nn.BatchNorm2d(outputs)]

    expand = [
        *convolve(channels, wide, 1),
        nn.ReLU6(),
        *convolve(wide, wide, 5, wide),
        nn.Hardswish(),
    ]
    gate = [nn.Conv2d(wide, channels, 1), nn.SiLU(), nn.Conv2d(channels, wide, 1), nn.Sigmoid()]
    parts = nn.ModuleList(nn.Sequential(*p) for p in (expand, gate, convolve(wide, channels, 1)))

    def forward(net: nn.ModuleList, x: Tensor) -> Tensor:
        y = net[0](x)
        return x + net[2](y * net[1](y.mean((2, 3), keepdim=True)))

    return model(parts, forward, randn(1, channels, side, side))


def unet(channels: int, side: int) -> Case:
    def block(inputs: int, outputs: int) -> nn.Module:
        conv = nn.Conv2d(inputs, outputs, 3, padding=1)
        return nn.Sequential(conv, nn.GroupNorm(2, outputs), nn.SiLU())

    up = nn.ConvTranspose2d(2 * channels, channels, 2, 2)
    parts = [block(3, channels), block(channels, 2 * channels), up, block(2 * channels, channels)]

    def forward(net: nn.ModuleList, x: Tensor) -> Tensor:
        skip = net[0](x)
        return net[3](torch.cat([skip, net[2](net[1](F.max_pool2d(skip, 2)))], 1))

    return model(nn.ModuleList(parts), forward, randn(1, 3, side, side))


def dynamic_encoder(unknown: int, batch: int, seq: int, heads: int, hidden: int) -> Case:
    """A transformer layer whose batch size (0) or sequence length (1) is unknown until run time.

    With both unknown, torch-mlir exports a linear layer wrongly: it takes the second to be 1.
    """
    mlp = nn.Sequential(nn.Linear(hidden, 4 * hidden), nn.GELU(), nn.Linear(4 * hidden, hidden))
    parts = nn.ModuleList([nn.LayerNorm(hidden), nn.Linear(hidden, 3 * hidden), mlp])

    def forward(net: nn.ModuleList, x: Tensor) -> Tensor:
        qkv = net[1](net[0](x)).chunk(3, -1)
        q, k, v = (part.unflatten(-1, (heads, -1)).transpose(1, 2) for part in qkv)
        x = x + ((q @ k.mT / 8).softmax(-1) @ v).transpose(1, 2).flatten(2)
        return x + net[2](x)

    case = model(parts, forward, randn(batch, seq, hidden))
    return Case(case.module, case.inputs, (({unknown: Dim.AUTO},),))


def transformer(kind: str, batch: int, seq: int, layers: int, heads: int, hidden: int) -> Case:
    """A Hugging Face model of `seq` tokens, or of images `seq` pixels wide."""
    from transformers import AutoConfig, AutoModel

    sizes = {
        "hidden_size": hidden,
        "intermediate_size": 4 * hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
    }
    text = {"vocab_size": 4 * hidden, "max_position_embeddings": seq}
    particular = {
        "bert": text,
        "llama": {**text, "num_key_value_heads": heads // 2, "use_cache": False},
        "vit": {"image_size": seq, "patch_size": seq // 14},
    }
    net = AutoModel.from_config(AutoConfig.for_model(kind, **sizes, **particular[kind]))
    x = randn(batch, 3, seq, seq) if kind == "vit" else randint(4 * hidden, (batch, seq))
    return model(net, lambda net, x: net(x).last_hidden_state, x)


def convnext(side: int, widths: list[int]) -> Case:
    from transformers import ConvNextConfig, ConvNextModel

    config = ConvNextConfig(num_stages=2, hidden_sizes=widths, depths=[2, 2])
    return model(
        ConvNextModel(config), lambda net, x: net(x).pooler_output, randn(1, 3, side, side)
    )


WORKLOADS = {
    "llama": Workload(
        "model", transformer, ("llama", 1, 128, 4, 8, 512), ("llama", 1, 9, 2, 4, 24)
    ),
    "vit": Workload("model", transformer, ("vit", 1, 224, 4, 6, 384), ("vit", 2, 28, 1, 3, 21)),
    "bert_batch": Workload(
        "model", transformer, ("bert", 8, 64, 4, 4, 256), ("bert", 3, 7, 2, 3, 21)
    ),
    "convnext": Workload("model", convnext, (224, [96, 192]), (40, [6, 10])),
    "mobilenet_block": Workload("model", mobilenet_block, (40, 56), (5, 13)),
    "unet": Workload("model", unet, (32, 128), (6, 14)),
    "lstm": Workload("model", recurrent, (nn.LSTMCell, 8, 16, 512), (nn.LSTMCell, 3, 2, 19)),
    "gru": Workload("model", recurrent, (nn.GRUCell, 8, 1, 512), (nn.GRUCell, 3, 1, 19)),
    "dynamic_batch": Workload("model", dynamic_encoder, (0, 4, 100, 4, 256), (0, 2, 7, 3, 18)),
    "dynamic_sequence": Workload("model", dynamic_encoder, (1, 1, 300, 4, 256), (1, 1, 7, 3, 18)),
    # Convolutions.
    "conv_1x1": image_layer(lambda c: nn.Conv2d(c, 2 * c, 1)),
    "conv_7x7_stem": layer(lambda c: nn.Conv2d(c, 24, 7, 2, 3), (1, 3, 224, 224), (1, 3, 17, 22)),
    "conv_dilated": image_layer(lambda c: nn.Conv2d(c, c, 3, padding=2, dilation=2)),
    "conv_grouped": image_layer(lambda c: nn.Conv2d(c, 2 * c, 3, padding=1, groups=4)),
    "conv_transposed": image_layer(lambda c: nn.ConvTranspose2d(c, c // 2, 4, 2, 1)),
    "conv_uneven": image_layer(lambda c: nn.Conv2d(c, c + 1, (1, 5), (2, 1), (0, 1))),
    "conv_reflected": image_layer(lambda c: nn.Conv2d(c, c, 3, padding=1, padding_mode="reflect")),
    "conv_1d": layer(lambda c: nn.Conv1d(c, 2 * c, 5, 2, 2), (2, 80, 3000), (2, 5, 41)),
    "conv_1d_depthwise": layer(lambda c: nn.Conv1d(c, c, 4, 1, 3, 1, c), (1, 768, 512), (1, 7, 21)),
    "conv_3d": layer(lambda c: nn.Conv3d(c, c + 2, 3, 1, 1), (1, 16, 16, 32, 32), (1, 3, 5, 6, 7)),
    # Pooling, norms and resampling.
    "avg_pool": images(lambda x: F.avg_pool2d(x, 3, 2, 1)),
    "adaptive_pool": images(lambda x: F.adaptive_avg_pool2d(x, (3, 5))),
    "global_pool": images(lambda x: F.adaptive_avg_pool2d(x, 1)),
    "max_pool_ceil": images(lambda x: F.max_pool2d(x, 3, 2, ceil_mode=True)),
    "group_norm": image_layer(lambda c: nn.GroupNorm(4, c)),
    "instance_norm": image_layer(lambda c: nn.InstanceNorm2d(c, affine=True)),
    "prelu": image_layer(nn.PReLU),
    "channel_softmax": images(lambda x: x.softmax(1)),
    "upsample_nearest": images(lambda x: F.interpolate(x, scale_factor=2)),
    "upsample_bilinear": images(lambda x: F.interpolate(x, scale_factor=2, mode="bilinear")),
    "pixel_shuffle": images(lambda x: F.pixel_shuffle(x, 2)),
    "channels_last": images(lambda x: x.permute(0, 2, 3, 1).contiguous()),
    # Reductions and scans.
    "rms_norm": matrices(lambda x: x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()),
    "log_softmax": matrices(lambda x: x.log_softmax(-1)),
    "logsumexp": matrices(lambda x: x.logsumexp(0)),
    "argmax": matrices(lambda x: (x.argmax(1), *x.min(0))),
    "variance": matrices(lambda x: (x.var(0), x.std(1))),
    "total": matrices(lambda x: (x.abs().sum(), x.amax())),
    "cosine": matrices(F.cosine_similarity, 2),
    "any_all": matrices(lambda x: ((x > 2).any(1), (x < 2).all(0), (x > 0).sum(1))),
    "cumsum": matrices(lambda x: (x.cumsum(1), x.cumsum(0))),
    "sort": matrices(lambda x: x.sort(1).values),
    "topk": matrices(lambda x: tuple(x.topk(5))),
    # Elementwise.
    "where_clamp": matrices(lambda a, b: torch.where(a > b, a.clamp(-0.5, 1), b.abs().sqrt()), 2),
    "trigonometry": matrices(lambda a, b: (3 * a).sin() * b.cos() + torch.atan2(a, b), 2),
    "powers": matrices(lambda a, b: (a.abs() + 1).pow(b) + a.pow(3) + 2**b, 2),
    "activations": matrices(lambda x: F.elu(x) + F.softplus(x) + F.mish(x) + F.leaky_relu(x)),
    "rounding": matrices(lambda x: ((9 * x).round() + x.floor() * x.sign(), (9 * x).int())),
    "swiglu": matrices(lambda a, b: F.silu(a) * b, 2),
    "rotary": matrices(rotary),
    # Data movement.
    "cat_stack": matrices(lambda a, b: (torch.cat([a, b, a], 1), torch.stack([a, b], -1)), 2),
    "split": matrices(lambda x: tuple(2 * part for part in x.chunk(3, 1))),
    "flip_roll": matrices(lambda x: x.flip(1) + x.roll((2, -3), (0, 1))),
    "strided_slice": matrices(lambda x: F.pad(x[1::2, ::3], (1, 2, 3, 0), value=1.5)),
    "triangle": matrices(lambda x: x.tril(1) + x[:1].repeat(len(x), 1).triu()),
    "embedding": indexed(lambda table, i: F.embedding(i, table)),
    "index_select": indexed(lambda table, i: table.index_select(1, i)),
    "gather": indexed(lambda table, i: table.gather(1, i[:, None])),
    "scatter_add": indexed(lambda t, i: t.scatter_add(0, i[:, None].expand_as(t), 2 * t)),
    "cross_entropy": indexed(F.cross_entropy),
    # Contractions.
    "matmul_transposed": product(lambda a, b: b.t() @ a.t()),
    "gram": product(lambda a, b: (a.t() @ a) @ b),
    "matvec": product(lambda a, b: a @ b[:, 0]),
    "outer": product(lambda a, b: torch.outer(a[0], b[0])),
    "distances": product(lambda a, b: (a[:, :, None] - b).square().sum(1)),
    "einsum": images(lambda x: torch.einsum("bchw,bdhw->bcd", x, x)),
    "decode_attention": Workload("kernel", decode_attention, (32, 8, 1024, 128), (6, 2, 19, 10)),
    "quantized_linear": Workload("kernel", quantized_linear, (4, 2048, 2048), (3, 37, 21)),
    # Other element types.
    "matmul_f64": product(torch.matmul, F64),
    "matmul_i8": product(torch._int_mm, torch.int8),
    "matmul_i32": product(torch.matmul, torch.int32),
    "matmul_relu_f16": product(lambda a, b: (a @ b).relu(), F16),
    "matmul_relu_bf16": product(lambda a, b: (a @ b).relu(), BF16),
    "softmax_f64": matrices(lambda x: x.softmax(-1), dtype=F64),
    "gelu_f16": matrices(F.gelu, dtype=F16),
    "add_bf16": matrices(lambda a, b: a * b + a, 2, BF16),
    "integers_i64": matrices(lambda a, b: (a // 7 + b % 5, (a & b).sum(1)), 2, torch.int64),
    "integers_i8": matrices(lambda a, b: (a * b + a, torch.maximum(a, b).float()), 2, torch.int8),
    # Sizes unknown until run time.
    "dynamic_softmax": dynamic(lambda x: x.softmax(1)),
    "dynamic_layernorm": dynamic(lambda x: F.layer_norm(x, x.shape[-1:]).mean(1)),
    "dynamic_attention": dynamic(lambda x: (x @ x.mT / 16).softmax(-1) @ x),
    "dynamic_cat": dynamic(lambda x: torch.cat([x, x.tanh()], 1).relu()),
}
