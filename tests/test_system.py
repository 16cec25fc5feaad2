import pytest

from terrace import system


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")


@pytest.mark.parametrize(
    ("membership", "files", "quotas"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, [3]),
        ("0::/outside/the/container", {"cpu.max": "50000 100000"}, [1]),
        (
            "4:memory:/x\n1:cpu,cpuacct:/",
            {"cpu,cpuacct/cpu.cfs_quota_us": "400", "cpu,cpuacct/cpu.cfs_period_us": "100"},
            [4],
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, []),
    ],
)
def test_cpu_quotas(tmp_path, membership, files, quotas):
    write(tmp_path, {"membership": membership, **files})
    assert list(system.cpu_quotas(tmp_path / "membership", tmp_path)) == quotas


def test_cache_sizes_skip_instruction_caches_and_fall_back(tmp_path):
    for index, (kind, size) in enumerate([("Instruction", "32K"), ("Data", "48K")]):
        write(tmp_path / f"cpu0/cache/index{index}", {"level": "1", "type": kind, "size": size})
    assert system.cache_bytes(1, 7, tmp_path) == 48 << 10
    assert system.cache_bytes(2, 7, tmp_path) == 7


@pytest.mark.parametrize("size", [0, 1, 1000, system.HUGE_PAGE + 5])
def test_allocations_are_aligned_and_writable(size):
    block = system.allocate(size)
    block[:] = 1
    assert block.sum() == size
    assert size == 0 or block.ctypes.data % system.ALIGNMENT == 0


def test_impossible_allocation_is_a_memory_error():
    with pytest.raises(MemoryError):
        system.allocate(1 << 62)


def test_in_parallel_keeps_the_order_of_results_and_of_errors():
    assert system.in_parallel(str, range(100)) == list(map(str, range(100)))
    assert system.in_parallel(str, []) == []
    with pytest.raises(IndexError):
        system.in_parallel(lambda work: work(), [int, [].pop, lambda: 1 / 0])
