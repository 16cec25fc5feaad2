import ml_dtypes
import numpy as np
import pytest

from terrace.backends.saved.blocks import as_block
from terrace.backends.saved.weights import Weight, shared


def panels(weight, axis, width):
    """Cut `axis` into panels, which come first, with their lanes last."""
    moved = np.moveaxis(weight, axis, -1)
    padded = np.pad(moved, [(0, 0)] * (moved.ndim - 1) + [(0, -moved.shape[-1] % width)])
    return np.moveaxis(padded.reshape(*moved.shape[:-1], -1, width), -2, 0).copy()


def made(shape, dtype=np.float32):
    return np.random.default_rng(0).integers(1, 100, shape).astype(dtype)


def kept(weight, *constants):
    found = shared({"w": Weight(as_block(weight))}, constants)["w"]
    assert found.restored().tobytes() == weight.tobytes()
    return found.block


@pytest.mark.parametrize("dtype", [np.int8, np.float16, np.float64])
@pytest.mark.parametrize("shape", [(32, 48), (37, 50), (5, 100), (20, 7, 3, 3), (24, 19, 1, 1)])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_packed_weight_is_held_only_in_its_panels(shape, axis, dtype):
    packed = panels(weight := made(shape, dtype), axis, 16)
    decoy = np.ones_like(packed) * packed.flat[0]
    assert np.shares_memory(kept(weight, decoy, packed), packed)


@pytest.mark.parametrize("narrow", [ml_dtypes.bfloat16, np.float16])
def test_a_narrowed_weight_is_too_unless_it_was_rounded(narrow):
    packed = panels(weight := made((37, 50)), 0, 16).astype(narrow)
    assert np.shares_memory(kept(weight, packed), packed)
    weight[30, 31] += 1e-4
    assert not np.shares_memory(kept(weight, packed), packed)


def test_one_wrong_bit_anywhere_is_no_match():
    weight = made((20, 24))
    weight[3, 4] = 0.0
    for index in [(3, 4), (19, 23), (0, 1)]:
        (other := weight.copy())[index] *= -1
        packed = panels(other, 0, 16)
        assert not np.shares_memory(kept(weight, packed), packed)


@pytest.mark.parametrize("has_folder", [True, False])
def test_any_other_weight_is_copied_and_a_large_one_to_a_file(has_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("TERRACE_CACHE_DIR", str(tmp_path))
    if has_folder:
        (tmp_path / "compiled").mkdir()
    block = kept(weight := made((600, 600)), weight * 2)
    assert not np.shares_memory(block, weight) and block.flags.owndata != has_folder
    assert not list(tmp_path.glob("*/*"))
