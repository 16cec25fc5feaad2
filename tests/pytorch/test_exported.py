"""`terrace.compile` of what `torch.export` returns."""

import pickle

import numpy as np
import pytest
from torch_checks import fresh, torch  # noqa: F401

import terrace
from terrace import api
from terrace.torch import torch_mlir

nn, Dim = torch.nn, torch.export.Dim


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def exported(function, *arguments, sizes=None):
    model = function if isinstance(function, nn.Module) else Function(function)
    return torch.export.export(model, arguments, dynamic_shapes=sizes)


def close(array, tensor):
    np.testing.assert_allclose(array, tensor.numpy(), rtol=1e-5, atol=1e-5)


def test_weights_are_a_snapshot_that_torch_mlir_never_sees(monkeypatch):
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.MaxPool2d(2), nn.Dropout(), nn.Flatten()
    model, asked, answer = nn.Sequential(*layers, nn.Linear(72, 500)).eval(), [], torch_mlir._answer
    monkeypatch.setattr(torch_mlir, "_answer", lambda text: asked.append(text) or answer(text))
    source = exported(model, torch.randn(2, 3, 8, 8), sizes=[{0: Dim("batch")}])
    program = terrace.compile(source)
    assert 0 < max(map(len, asked)) < 3000
    inputs = [torch.randn(batch, 3, 8, 8) for batch in (1, 5)]
    wanted = list(map(model, inputs))
    for weight in model.parameters():
        weight.zero_()
    for x, y in zip(inputs, wanted, strict=True):
        close(program(x), y)
    close(pickle.loads(pickle.dumps(program))(inputs[0]), wanted[0])


def test_a_mutated_input_is_written_in_place_and_a_buffer_is_state():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.calls = nn.Buffer(torch.zeros(1), persistent=False)

        def forward(self, cache, x, at):
            before = self.calls.clone()
            self.calls += 1
            cache[1].index_copy_(1, at, x)
            cache[0, :, 2:4] = self.calls
            return cache.sum((0, 2)), cache[1, :, :2], before

    def arguments(count):
        return torch.randn(2, count, 4), torch.randperm(50)[:count]

    model, theirs, ours = Model(), torch.zeros(2, 2, 50, 4), np.zeros((2, 2, 50, 4), np.float32)
    source = exported(
        model, theirs.clone(), *arguments(3), sizes=[None, {1: (n := Dim("n"))}, {0: n}]
    )
    compilation = api.prepare(source, api.Options())
    program = compilation.finish()
    for count in 5, 1, 2:
        x, at = arguments(count)
        for pair in zip(program(ours, x, at), model(theirs, x, at), strict=True):
            close(*pair)
        close(ours, theirs)
    copies = [
        remark.data["bytes"] for remark in compilation.context.remarks if remark.kind == "copy"
    ]
    assert max(copies) < ours.nbytes / 10


def test_what_the_export_assumed_of_sizes_is_checked():
    n = Dim("n", min=3, max=8)
    source = exported(
        lambda x, y: x.view(-1, 2).sum(1) * y,
        torch.ones(8),
        torch.ones(4),
        sizes=[{0: 2 * n}, {0: n}],
    )
    program = terrace.compile(source)
    close(program(torch.ones(6), torch.ones(3)), torch.full((3,), 2.0))
    for sizes, message in [((6, 4), "of x equal to 2"), ((4, 2), ">= 3"), ((18, 9), "<= 8")]:
        with pytest.raises(terrace.ExecutionError, match=message):
            program(*map(torch.ones, sizes))


@pytest.mark.parametrize("affine", [False, True])
def test_group_norms_and_windows_compile_for_any_size(affine):
    norm = nn.GroupNorm(2, 6, affine=affine).eval()
    for weight in norm.parameters():
        weight.normal_()
    model = nn.Sequential(norm, Function(lambda x: x.unfold(-1, 3, 2).unfold(1, 4, 1)))
    source = exported(model, torch.randn(2, 6, 5, 9), sizes=[dict.fromkeys([0, 2, 3], Dim.AUTO)])
    program = terrace.compile(source)
    for shape in (2, 6, 5, 9), (3, 6, 4, 12):
        x = torch.randn(shape) + 10
        close(program(x), model(x))


def test_a_write_through_windows_is_refused():
    def function(x):
        y = x * 2
        y.unfold(0, 2, 3).add_(1)  # PyTorch's trace of this loses y[2] and y[5].
        return y

    with pytest.raises(terrace.Error, match="write through the view"):
        terrace.compile(exported(function, torch.ones(8)))


def test_numbers_in_and_out():
    def function(x, count, fixed, at):
        start = at.item()
        torch._check(start >= 0)
        torch._check(start + 2 <= x.shape[0])
        return {
            "a": x[:count] * fixed,
            "b": (count + 1, None, x.narrow(0, start, 2).to(torch.uint8)),
        }

    x = torch.arange(200.0, 209.0)
    source = exported(function, x, 3, 2.0, torch.tensor(1), sizes=[None, Dim.DYNAMIC, None, None])
    program = terrace.compile(source)
    part, count, bytes = program(x, 5, torch.tensor(6))
    close(part, x[:5] * 2)
    assert (count, bytes.dtype, bytes.tolist()) == (6, np.uint8, [206, 207])
    with pytest.raises(terrace.ExecutionError):
        program(x, 5, torch.tensor(8))


def test_an_unsupported_op_is_named_with_its_line():
    with pytest.raises(terrace.UnsupportedError, match=r"aten\.lgamma(?s:.*)torch\.compile"):
        terrace.compile(exported(lambda x: x.lgamma(), torch.ones(2)))


def test_a_negative_integer_or_a_squeezed_size_that_tracing_ruled_out_is_refused():
    sizes = [{0: Dim("rows")}, Dim.DYNAMIC]
    source = exported(lambda x, n: x.squeeze(0) + n % 3, torch.ones(3, 2), 5, sizes=sizes)
    program = terrace.compile(source)
    assert program(torch.ones(2, 2), 1).tolist() == [[2, 2], [2, 2]]
    with pytest.raises(terrace.ExecutionError, match=">= 0"):
        program(torch.ones(2, 2), -1)
    with pytest.raises(terrace.ExecutionError, match="keep dimension 0"):
        program(torch.ones(1, 2), 1)


def test_a_lazily_negated_tensor_is_refused():
    program = terrace.compile(exported(lambda x: x + x, torch.ones(1)))
    negated = torch.tensor([2j]).conj().imag
    with pytest.raises(terrace.InputError, match="negated"):
        program(negated)
    assert program(negated.resolve_neg()).tolist() == [-4]


def test_a_mutated_buffer_that_shares_memory_with_another_is_refused():
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.whole = nn.Buffer(torch.zeros(4))
            self.register_buffer("part", self.whole[1:])

        def forward(self, x):
            self.whole.add_(x)
            return self.part * 2

    with pytest.raises(terrace.UnsupportedError, match="cannot trace"):
        terrace.compile(exported(Tied(), torch.ones(4)))
