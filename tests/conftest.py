import numpy as np
import pytest


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep tests, and the processes that they start, out of the user's cache; verify every step."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TERRACE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("TERRACE_CACHE_MB", raising=False)
        patch.delenv("TERRACE_CACHE_PROGRAMS", raising=False)
        patch.setenv("TERRACE_VERIFY", "1")
        yield


@pytest.fixture
def rng():
    """Seeded afresh for each test, so that its numbers do not depend on which tests ran before."""
    return np.random.default_rng(0)
