"""What a compilation must not spend time on."""

from filechecked import transformed
from new_process import run_python

from terrace.transforms.schedule import lanes


def test_the_road_for_the_cpu_imports_no_pass_for_a_gpu():
    script = """import sys
from terrace import road
passes = {f"terrace.transforms.{name}" for name in ("gpu.mapping", "pipelining.loops")}
assert road.CPU and not passes & sys.modules.keys()
assert road.CUDA is road.CUDA and passes <= sys.modules.keys()"""
    run_python(script)


def test_choosing_a_register_tile_is_linear_in_the_inputs(monkeypatch):
    def questions(count):
        type, names = "tensor<8x8xf32>", [f"%x{n}" for n in range(count)]
        maps = ", ".join(["affine_map<(i, j) -> (i, j)>"] * (count + 1))
        sums = " ".join(f"%s{n + 1} = arith.addf %s{n}, %a{n} : f32" for n in range(count))
        text = f"""func.func @main({", ".join(f"{x}: {type}" for x in names)}) -> {type} {{
          %r = linalg.generic {{indexing_maps = [{maps}],
                                iterator_types = ["parallel", "parallel"]}}
              ins({", ".join(names)} : {", ".join([type] * count)}) outs(%x0 : {type}) {{
          ^bb0({"".join(f"%a{n}: f32, " for n in range(count))}%s0: f32):
            {sums}
            linalg.yield %s{count} : f32
          }} -> {type}
          return %r : {type}
        }}"""
        asked.clear()
        transformed(text, "tile")
        return len(asked)

    asked, real = [], lanes.stride_along
    monkeypatch.setattr(lanes, "stride_along", lambda *a: asked.append(a) or real(*a))
    assert 0 < questions(40) <= 4 * questions(10)
