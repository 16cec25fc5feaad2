"""Comparing the back end with eager PyTorch. Importing this skips a test file without torch."""

import contextlib
import warnings
from unittest import mock

import pytest

pytest.importorskip("torch_mlir", reason="needs the torch extra")
torch = pytest.importorskip("torch", reason="needs the torch extra")

from terrace import api  # noqa: E402
from terrace.torch import FallbackWarning  # noqa: E402


@pytest.fixture(autouse=True)
def fresh():
    """Nothing captured yet, the same random numbers, and no gradients."""
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@contextlib.contextmanager
def observed():
    """Collects the programs that are built, and the texts of the warnings of fallbacks."""
    programs, texts, build = [], [], api.build

    def counting(*arguments):
        programs.append(build(*arguments))
        return programs[-1]

    with mock.patch.object(api, "build", counting), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield programs, texts
    texts += [str(each.message) for each in caught if each.category is FallbackWarning]


def agrees(function, *calls, tolerance=None, **keywords):
    """One program, with no fallback, gives eager's results and leaves eager's arguments."""
    compiled = torch.compile(function, backend="terrace", fullgraph=True, **keywords)
    limits = {} if tolerance is None else {"rtol": tolerance, "atol": tolerance}
    with observed() as (built, fallbacks):
        for arguments in calls:
            theirs = [x.clone() if isinstance(x, torch.Tensor) else x for x in arguments]
            wanted = function(*theirs), theirs
            got = compiled(*arguments), list(arguments)
            torch.testing.assert_close(got, wanted, equal_nan=True, **limits)
    assert not fallbacks, fallbacks[0]
    assert len(built) == 1, f"{len(built)} programs were built"
