import pytest
from filechecked import step

import terrace
from terrace.dialects import func
from terrace.ir.pipeline import Context, Pipeline


@pytest.mark.parametrize(
    ("variable", "checkpoint", "culprit"),
    [("1", False, "the pass b"), ("", True, "a pass from a to c"), ("", False, "from a to d")],
)
def test_invalid_ir_is_always_found(monkeypatch, variable, checkpoint, culprit):
    monkeypatch.setenv("TERRACE_VERIFY", variable)
    breaks = step("b", lambda module: module.find(func.Return)[0].erase())
    pipeline = Pipeline(step("a"), breaks, step("c", checkpoint=checkpoint), step("d"))
    with pytest.raises(terrace.CompilerBugError, match=f"{culprit} made invalid IR"):
        pipeline.run(terrace.parse("func.func @f() { return }"), Context(saves_bugs=False))


def test_ir_so_broken_that_the_verifier_crashes_is_blamed_on_its_pass():
    def breaks(module):
        module.find(func.Func)[0].function_type = None

    with pytest.raises(terrace.CompilerBugError, match="the pass a made invalid IR: Attribute"):
        Pipeline(step("a", breaks)).run(
            terrace.parse("func.func @f() { return }"), Context(saves_bugs=False)
        )
