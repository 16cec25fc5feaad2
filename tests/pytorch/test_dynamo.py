"""`torch.compile(model, backend="terrace")`: what crosses, what is mutated, what falls back."""

from unittest import mock

import pytest
from torch_checks import agrees, fresh, observed, torch  # noqa: F401

import terrace
from terrace import api
from terrace.program import Program
from terrace.torch import torch_mlir

nn, F = torch.nn, torch.nn.functional


def compiled(function, **keywords):
    return torch.compile(function, backend="terrace", **keywords)


def test_one_compile_serves_every_batch_and_length():
    layer, norm = nn.Linear(8, 24), nn.LayerNorm(8)

    def model(x, count):
        batch, length, _ = x.shape
        q, k, v = (t.view(batch, length, 2, 4).transpose(1, 2) for t in layer(norm(x)).chunk(3, -1))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        return mixed[:, -1] / length**0.5, mixed.mean(1) + torch.arange(count).sum(), length + 1

    calls = [(torch.randn(b, n, 8), count) for b, n, count in [(3, 5, 7), (2, 19, 4), (6, 6, 6)]]
    agrees(model, *calls, dynamic=True, tolerance=1e-5)


def test_dense_tensors_cross_without_a_copy():
    seen, call = [], Program.__call__

    def spying(program, *arrays):
        seen.extend([*program.signature.bind(arrays)[0], call(program, *arrays)])
        return seen[-1]

    x, y = torch.randn(5, 3).t(), torch.randn(5, 3).bfloat16().t()
    with mock.patch.object(Program, "__call__", spying):
        result = compiled(lambda x, y: x * y)(x, y)
    assert [array.ctypes.data for array in seen] == [t.data_ptr() for t in (x, y, result)]
    assert result.stride() == (1, 3) and torch.equal(result, x * y)


def test_inputs_with_gaps_repeats_and_no_elements():
    base = torch.randn(6, 8)
    inputs = base[1::2, 2:6], base[0, :4].expand(3, 4), torch.tensor(2.0), torch.zeros(0, 4)
    agrees(lambda a, b, c, d: (a * b + c, torch.cat([a, d]), d.sum(0), d + 1, c.exp()), inputs)


def test_outputs_alias_as_in_eager():
    def function(x):
        y = x + 1
        return y, y.t(), y[1:, ::2], x[0], x.clone(), y.clone(), x + 1, torch.ones(2), torch.ones(2)

    def layout(x, results):
        storages = [t.untyped_storage().data_ptr() for t in (x, *results)]
        return [storages.index(each) for each in storages], [t.stride() for t in results]

    x, run = torch.randn(3, 4), compiled(function)
    assert layout(x, run(x)) == layout(x, function(x))
    for result in run(x.clone()):
        result.zero_()
    torch.testing.assert_close(run(x), function(x))


def test_mutated_inputs():
    def function(a, b, c, d):
        before = a.sum()
        spare = a.clone()
        a.copy_(b)
        b.copy_(spare)
        c[1:] = c[:-1] * 2
        d.add_(before)
        return c, spare

    agrees(function, (torch.randn(4), torch.randn(4), torch.randn(3, 5).t(), torch.randn(8)[::2]))


def test_inputs_that_share_memory():
    def function(a, b):
        a.add_(1)
        return a * b

    ours, theirs = torch.arange(6.0), torch.arange(6.0)
    with observed():
        got = compiled(function)(ours[:4], ours[2:])
    torch.testing.assert_close((got, ours), (function(theirs[:4], theirs[2:]), theirs))


def test_a_cache_is_written_in_place():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.cache = nn.Buffer(torch.zeros(2, 64, 8))

        def forward(self, x, at):
            self.cache.index_copy_(1, at, x.tanh())
            return self.cache.sum(1)

    ours, theirs, remarks = Model(), Model(), []

    def build(module, options):
        compilation = api.prepare(module, options)
        program = compilation.finish()
        remarks.extend(compilation.context.remarks)
        return program

    run, address = compiled(ours), ours.cache.data_ptr()
    with mock.patch.object(api, "build", build):
        for step in range(3):
            arguments = torch.randn(2, 1, 8), torch.tensor([step * 5])
            torch.testing.assert_close(run(*arguments), theirs(*arguments))
    torch.testing.assert_close(ours.cache, theirs.cache)
    assert ours.cache.data_ptr() == address
    assert max(r.data["bytes"] for r in remarks if r.kind == "copy") < ours.cache.nbytes / 8


def test_an_input_is_not_overwritten_before_pytorch_has_read_it():
    def function(x):
        later = torch.lgamma(x * 2) + x
        x.add_(1)
        return later

    ours, theirs = torch.full((4,), 3.0), torch.full((4,), 3.0)
    with observed():
        torch.testing.assert_close((compiled(function)(ours), ours), (function(theirs), theirs))


def test_only_the_unsupported_op_runs_in_pytorch_and_is_named_once():
    def function(x):
        y = torch.lgamma(x.exp()) + 1
        torch._dynamo.graph_break()
        return torch.lgamma(y)

    run = compiled(function)
    with observed() as (programs, fallbacks):
        for x in torch.randn(4), torch.randn(4), torch.randn(4, dtype=torch.float64):
            torch.testing.assert_close(run(x), function(x))
    [text] = fallbacks
    assert "aten.lgamma" in text and __file__ in text
    assert len(programs) == 4


def test_random_ops_draw_pytorchs_numbers():
    def function(x):
        return F.dropout(x * 2, 0.5) + torch.rand(50) - torch.randn_like(x)

    x = torch.randn(50)
    with observed() as (programs, fallbacks):
        torch.manual_seed(1)
        got = compiled(function)(x), torch.rand(1)
    torch.manual_seed(1)
    torch.testing.assert_close(got, (function(x), torch.rand(1)))
    assert programs and len(fallbacks) == 1


def test_sizes_that_depend_on_data():
    def function(x):
        return x[x > 0].exp().sum() + torch.ones(x.argmax().item() + 1).sum()

    patch = {"capture_dynamic_output_shape_ops": True, "capture_scalar_outputs": True}
    with torch._dynamo.config.patch(patch), observed() as (programs, _):
        run = compiled(function, fullgraph=True)
        for x in torch.randn(9), -torch.rand(9):
            torch.testing.assert_close(run(x), function(x))
    assert len(programs) == 2


@pytest.mark.parametrize(("dims", "left"), [((), True), ((0,), True), ((1,), False)])
def test_a_squeeze_whose_rank_depends_on_data_runs_in_pytorch(dims, left):
    def function(x):
        return x.nonzero().squeeze(*dims) + 1

    with observed() as (programs, fallbacks):
        run = compiled(function, fullgraph=True)
        for x in torch.tensor([[0, 2, 0], [0, 0, 0], [1, 0, 3]]):
            torch.testing.assert_close(run(x), function(x))
    assert ("depends on data" in fallbacks[0], not programs) == (left, left)


def test_a_write_through_windows_runs_in_pytorch():
    def function(x):
        (y := x + 1).unfold(0, 2, 3).add_(1)
        return y

    with observed() as (programs, fallbacks):
        assert compiled(function)(torch.arange(5.0)).tolist() == [2, 3, 3, 5, 6]
    assert "aten.unfold" in fallbacks[0] and not programs


def test_training_runs_in_pytorch():
    model, x = nn.Sequential(nn.Linear(4, 3), nn.Tanh()), torch.randn(2, 4)
    with torch.enable_grad(), observed() as (programs, fallbacks):
        run = compiled(model)
        gradients = [torch.autograd.grad(f(x).sum(), model[0].weight) for f in (run, run, model)]
    torch.testing.assert_close(gradients[0], gradients[2])
    [text] = fallbacks
    assert "linear needs a gradient" in text and not programs


def test_a_crash_of_torch_mlir_is_a_fallback(tmp_path):
    (tool := tmp_path / "tool").write_text("#!/bin/sh\nkill -SEGV $$\n")
    tool.chmod(0o755)
    x = torch.randn(3)
    with mock.patch.object(torch_mlir, "installed", lambda: (tool, "0")), observed() as (_, texts):
        torch.testing.assert_close(compiled(lambda x: x.sin().sum())(x), x.sin().sum())
    [text] = texts
    assert "aten.sin" in text and "crashed" in text


def test_an_op_that_terrace_refuses_is_a_fallback():
    build, x = api.build, torch.randn(3)

    def refusing(module, options):
        for op in module.walk():
            if op.name == "math.cos":
                raise op.error("is refused", kind=terrace.UnsupportedError)
        return build(module, options)

    with mock.patch.object(api, "build", refusing), observed() as (programs, texts):
        torch.testing.assert_close(compiled(lambda x: x.cos() * 2)(x), x.cos() * 2)
    assert len(programs) == 1 and "leaves aten.cos to" in texts[0]


@pytest.mark.parametrize("index", [5, -1])
def test_a_fault_is_an_error_at_the_users_line(index):
    table = torch.randn(5, 2)
    with pytest.raises(terrace.ExecutionError, match=r"(?s)test_dynamo\.py.*F\.embedding"):
        compiled(lambda ids: F.embedding(ids, table))(torch.tensor([index]))


@pytest.mark.parametrize("options", [{"froze": True}, {"frozen": "no"}, {"threads": 0}])
def test_bad_options(options):
    with pytest.raises(Exception, match="fix: "):
        compiled(lambda x: x + 1, options=options)(torch.ones(1))
