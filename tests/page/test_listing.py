import terrace
from terrace.page.listing import SourceLines, listing

NESTED = """// A comment {
#id = affine_map<(i) -> (i)>
func.func @main(%x: tensor<4xf32>, %c: i1, %m: vector<4xi1>, %v: vector<4xf32>)
    -> tensor<4xf32> {
  %r = scf.if %c -> tensor<4xf32> {
    %y = linalg.generic {indexing_maps = [#id], iterator_types = ["parallel"]}
        outs(%x : tensor<4xf32>) {
    ^bb0(%a: f32):
      %n = arith.negf %a : f32
      linalg.yield %n : f32
    } -> tensor<4xf32>
    scf.yield %y : tensor<4xf32>
  } else {
    %s = vector.mask %m { vector.reduction <add>, %v : vector<4xf32> into f32 }
        : vector<4xi1> -> f32
    scf.yield %x : tensor<4xf32>
  }

  return %r : tensor<4xf32>
}
"""


def parsed(text):
    module = terrace.parse(text)
    return module, SourceLines(module)


def test_each_printed_line_has_the_source_line_of_its_op():
    module, lines = parsed(NESTED)
    text, origins = listing(module, lines)
    assert text == str(module)
    assert origins == [0, 1, 3, 5, 6, 6, 9, 10, 6, 12, 5, 14, 16, 5, 19, 3, 1]


def test_an_op_stands_for_its_regions_and_its_later_lines():
    module, lines = parsed(NESTED)
    extents = lines.extents(module)
    assert [extents[line] for line in (3, 5, 6, 9)] == [3, 16, 10, 9]
    origins = lines.listing(extents).origins
    assert origins == [0, 0, 3, 3, 5, 6, 6, 6, 9, 10, 6, 12, 5, 14, 14, 16, 5, 0, 19, 3]


def test_line_ends_and_a_byte_order_mark_change_nothing():
    def both(text):
        module, lines = parsed(text)
        return listing(module, lines), lines.listing(lines.extents(module))

    assert both("\ufeff" + NESTED.replace("\n", "\r\n")) == both(NESTED)


def test_weights_are_left_out_and_small_constants_stay():
    module, lines = parsed(f"""func.func @main() {{
  %listed = arith.constant dense<{[12345] * 999 + [0]}> : tensor<1000xi32>
  %blob = arith.constant dense_resource<w> : tensor<1000xi8>
  %small = arith.constant dense<[7, 8]> : tensor<2xi32>
  return
}}
{{-# dialect_resources: {{ builtin: {{ w: "0x01000000{"AB" * 1000}" }} }} #-}}""")
    for text, _ in listing(module, lines), lines.listing(lines.extents(module)):
        assert "12345" not in text
        assert "ABAB" not in text
        assert "dense<[7, 8]>" in text
        assert "dense_resource<w>" in text
