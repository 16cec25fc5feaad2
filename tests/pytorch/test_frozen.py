"""A weight that changes never gives a stale result, frozen or not."""

import numpy as np
import pytest
from torch_checks import fresh, observed, torch  # noqa: F401

nn = torch.nn

CHANGES = {
    "in place": lambda layer: layer.weight.mul_(2),
    "through data": lambda layer: layer.weight.data[1, 2].add_(1),
    "new data": lambda layer: setattr(layer.weight, "data", torch.randn(3, 4)),
    "new parameter": lambda layer: setattr(layer, "weight", nn.Parameter(torch.randn(3, 4))),
    "through numpy": lambda layer: layer.weight.detach().numpy().fill(torch.rand(()).item()),
}


def frozen(model):
    return torch.compile(model, backend="terrace", options={"frozen": True})


def arguments_of(programs):
    return [len(program.signature.parameters) for program in programs]


def test_weights_are_arguments_by_default():
    layer, x = nn.Linear(4, 3), torch.randn(2, 4)
    run = torch.compile(layer, backend="terrace")
    with observed() as (programs, _):
        for change in CHANGES.values():
            torch.testing.assert_close(run(x), layer(x))
            change(layer)
    assert arguments_of(programs) == [3]


@pytest.mark.parametrize("change", CHANGES)
def test_a_frozen_weight_that_keeps_changing_becomes_an_argument(change):
    layer, x = nn.Linear(4, 3), torch.randn(2, 4)
    run = frozen(layer)
    with observed() as (programs, _):
        for _ in range(4):
            torch.testing.assert_close((run(x), run(x)), (layer(x), layer(x)))
            CHANGES[change](layer)
    assert arguments_of(programs) == ([1, 2] if change == "through numpy" else [1, 1, 2])


def test_a_change_reaches_every_graph_even_in_inference_mode():
    with torch.inference_mode():
        layer, inputs = nn.Linear(4, 3), (torch.randn(2, 4), torch.randn(4))
        run = frozen(layer)
        for _ in range(2):
            for x in inputs:
                torch.testing.assert_close(run(x), layer(x))
            layer.weight.add_(1)


def test_a_write_that_changes_nothing_compiles_nothing():
    layers, x = [nn.Linear(4, 3), nn.Linear(4, 3)], torch.randn(2, 4)
    with observed() as (programs, _):
        for layer in layers * 3:
            torch.testing.assert_close(frozen(layer)(x), layer(x))
            layer.weight.mul_(1)
    assert arguments_of(programs) == [1, 1]


def test_memory_that_numpy_shares_is_not_frozen():
    layer, x, shared = nn.Linear(4, 3), torch.randn(2, 4), np.ones((3, 4), np.float32)
    layer.weight.data = torch.from_numpy(shared)
    run = frozen(layer)
    with observed() as (programs, texts):
        run(x)
        shared[0, 0] = 5
        torch.testing.assert_close(run(x), layer(x))
    assert arguments_of(programs) == [2] and "deepcopy" in texts[0]
