import numpy as np
import pytest
from tensor_programs import ADD, Program, random_arguments

import terrace
from terrace import api
from terrace.ir.pipeline import Pipeline, Step
from terrace.road import CPU
from terrace.transforms.fuse import fuse
from terrace.transforms.tile import tile


@pytest.mark.parametrize("dropped", [s for s in CPU.steps if s.optional], ids=lambda s: s.name)
def test_a_program_stays_right_without_any_optional_step(dropped):
    p = Program()
    product = p.matmul(
        p.pad(p.argument(9, 10), [1, 0], [2, 1]), p.transpose(p.constant(20, 11), 1, 0)
    )
    text = p.text(p.softmax(p.generic("m n, n -> m n", ADD, product, p.argument(20))))
    compilation = api.prepare(terrace.parse(text), api.Options())
    Pipeline(*(s for s in CPU.steps if s is not dropped)).run(
        compilation.module, compilation.context
    )
    arguments = random_arguments(text)
    wanted = terrace.compile(terrace.parse(text), target="reference")(*arguments)
    np.testing.assert_allclose(compilation.link()(*arguments), wanted, atol=1e-5)


def test_a_table_in_the_wrong_order_is_refused_with_its_reason():
    with pytest.raises(ValueError, match="tile must come after fuse: one loop nest"):
        Pipeline(Step(tile, after={fuse: "one loop nest"}), Step(fuse))
