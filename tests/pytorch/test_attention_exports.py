"""Attention as torch-mlir exports it is one kernel on sm_90, and gives PyTorch's results."""

import math

import numpy as np
import pytest
from on_gpu import lowered

torch = pytest.importorskip("torch", reason="PyTorch is not installed")
fx = pytest.importorskip("torch_mlir.fx", reason="torch-mlir is not installed")
attend = torch.nn.functional.scaled_dot_product_attention


def shared_heads(q, k, v):
    return attend(q, k[:, :1], v[:, :1], is_causal=True, enable_gqa=True)


def with_empty_rows(q, k, v):
    return attend(q, k, v, attn_mask=(q[..., :1] > 0) & (k[..., 0] > 0)[..., None, :])


def written_out(q, k, v):
    """The three are slices of one array, with the heads after the sequence."""
    joined = torch.cat([x.transpose(1, 2).flatten(2) for x in (q, k, v)], -1) * 2
    q, k, v = (x.unflatten(2, (2, 64)).transpose(1, 2) for x in joined.split(128, -1))
    hidden = torch.ones(20, 20, dtype=torch.bool).triu(1)
    scores = (q @ k.transpose(2, 3) / 32).masked_fill(hidden, -math.inf)
    return (scores.softmax(-1, dtype=torch.float32).to(q.dtype) @ v).transpose(1, 2).flatten(2)


def capped_with_slopes(q, k, v):
    distances = torch.arange(20)[:, None] - torch.arange(20)
    scores = torch.tanh(q @ k.transpose(2, 3) / 64) * 8 - distances.abs().to(q.dtype) / 4
    return scores.softmax(-1) @ v


def causal(q, k, v):
    return attend(q, k, v, is_causal=True)


@pytest.mark.parametrize(
    ("function", "dynamic", "is_causal"),
    [
        (shared_heads, None, True),
        (with_empty_rows, None, False),
        (written_out, None, True),
        (capped_with_slopes, None, False),
        (causal, 2, True),
    ],
)
def test_one_kernel_gives_the_same(function, dynamic, is_causal):
    class Module(torch.nn.Module):
        def forward(self, q, k, v):
            return function(q, k, v)

    inputs = torch.randn(3, 2, 2, 20, 64, generator=torch.Generator().manual_seed(0)).half()
    shapes = dynamic and ({dynamic: torch.export.Dim("length")},) * 3
    exported = torch.export.export(
        Module(), tuple(x.clone() for x in inputs), dynamic_shapes=shapes
    )
    text = str(fx.export_and_import(exported, output_type="linalg-on-tensors"))
    compilation = lowered(text, arch="sm_90")
    (remark,) = (each for each in compilation.context.remarks if each.kind == "attention")
    assert "one kernel" in remark.message and remark.data["causal"] == is_causal
    got = compilation.link()(*inputs.numpy())
    np.testing.assert_allclose(got, function(*inputs.float()).numpy(), atol=4e-3, rtol=4e-3)
