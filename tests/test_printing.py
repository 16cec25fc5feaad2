import numpy as np
import pytest

import terrace
from terrace import printing


@pytest.mark.parametrize(
    ("format", "number", "text"),
    [
        ("%#o", np.int32(9), "011"),
        ("%#x", np.int32(0), "0"),
        ("%+u", np.int32(-9), "4294967287"),
        ("%lx", np.int64(-1), "f" * 16),
        ("[%.0d]", np.int8(0), "[]"),
        ("%08.3d", np.int64(-9), "    -009"),
        ("%d%%", np.True_, "1%"),
        ("%-3c|", np.int32(256 + 65), "A  |"),
        ("%06f", np.float32(-np.inf), "  -inf"),
        ("%+.1e", np.float16(2.5), "+2.5e+00"),
    ],
)
def test_printf_writes_what_c_would(format, number, text):
    assert printing.printf_text(format, [number]) == text


@pytest.mark.parametrize("format", ["%s", "%n", "%*d", "%1$d", "%d %d", "%", f"%{10**12}d"])
def test_printf_refuses_other_conversions(format):
    with pytest.raises(terrace.UnsupportedError, match="has the conversion"):
        printing.printf_text(format, [np.int32(1)])
