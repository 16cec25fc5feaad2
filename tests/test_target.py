import pytest

from terrace import system, target
from terrace.errors import InputError


def test_unknown_architecture_lists_the_known():
    with pytest.raises(InputError, match=r"(?s)'avx3'.*avx2, avx512, neon"):
        target.named("avx3")


def test_code_runs_only_where_its_instructions_exist():
    avx2, avx512, neon = map(target.named, ("avx2", "avx512", "neon"))
    assert avx2.runs_on(avx512)
    assert not avx512.runs_on(avx2)
    assert not neon.runs_on(avx512)
    assert not target.named("x86-64").has_fma
    assert neon.has_fma


def test_host_is_as_wide_as_the_widest_preset_that_it_runs():
    host = target.named("native")
    widths = [preset.vector_bytes for preset in target.PRESETS.values() if preset.runs_on(host)]
    assert host.vector_bytes == max(widths)
    assert host.cores == system.usable_cores()
