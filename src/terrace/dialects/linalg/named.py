"""Structured ops whose name implies their body and their maps, as rows of tables.

A row's `indexing` is written as for `einsum`: "mk,kn->mn". The loops are the output's letters and
then the others, or those after a `|`. In the first operand of a convolution or a pooling, a letter
whose capital is a loop too slides: `h` is `h * stride + H * dilation`. A scalar has no letters.
"""

from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any, ClassVar, TypeVar

from terrace.dialects import checks
from terrace.dialects.linalg import bodies
from terrace.dialects.linalg.structured import (
    INS_OUTS,
    MAPS,
    PARALLEL,
    REDUCTION,
    Structured,
    dialect,
    scalar_type,
    shape_of,
)
from terrace.errors import Location
from terrace.ir import AnyValue, Block, Operation, Region, codecs
from terrace.ir.affine import AffineMap, Dim, Expr
from terrace.ir.attributes import DenseElements
from terrace.ir.fields import Prop, prop
from terrace.ir.syntax.draft import Draft
from terrace.ir.types import I64, Type

Outline = list[tuple[type[Operation], list[int], tuple[int, ...], list[Type], Any, Any]]

_CAST = codecs.spelled("#linalg.type_fn<{}>", "cast_signed cast_unsigned")
_OPERANDS = "{attrs} " + INS_OUTS + " {more_attrs()} {arrow(results)}{standard_body()}"


@cache
def _letters(indexing: str) -> tuple[list[str], str]:
    """Each operand's letters, and the loops."""
    operands, _, order = indexing.partition("|")
    *inputs, output = operands.replace("->", ",").split(",")
    return [*inputs, output], order or "".join(dict.fromkeys(output + inputs[1] + inputs[0]))


@lru_cache(maxsize=1024)
def _maps(
    indexing: str, strides: tuple[int, ...] = (), dilations: tuple[int, ...] = ()
) -> tuple[AffineMap, ...]:
    operands, loops = _letters(indexing)
    results: list[list[Expr]] = [[Dim(loops.index(c)) for c in each] for each in operands]
    sliding = [i for i, letter in enumerate(operands[0]) if letter.upper() in loops]
    for i, stride, dilation in zip(sliding, strides, dilations, strict=True):
        results[0][i] = results[0][i] * stride + Dim(loops.index(operands[0][i].upper())) * dilation
    return tuple(AffineMap.of(len(loops), each) for each in results)


@lru_cache(maxsize=1024)
def _iterators(output: AffineMap) -> tuple[str, ...]:
    return tuple(PARALLEL if dim in output.used_dims else REDUCTION for dim in range(output.dims))


def _outline(body: Region) -> Outline:
    """A body as plain data, in which operands are numbers in order of definition."""
    numbers = {value: value.index for value in body.entry.arguments}
    outline: Outline = []
    for op in body.entry:
        operands = [numbers.get(use.value, -1) for use in op.slots]
        types = [value.type for value in op.values]
        outline.append((type(op), operands, op.segments, types, op.properties, op.attributes))
        for value in op.values:
            numbers[value] = len(numbers)
    return outline


@lru_cache(maxsize=1024)
def _standard_outline(recipe: bodies.Recipe, types: tuple[Type, ...], unsigned: bool) -> Outline:
    return _outline(bodies.build(recipe, types, unsigned))


def _standard_body(
    recipe: bodies.Recipe, operands: Sequence[AnyValue], properties: dict[str, Any], place: Location
) -> Region:
    types = tuple([scalar_type(value.type) for value in operands])
    block = Block(types)
    values, unsigned = list(block.arguments), properties.get("cast") == "cast_unsigned"
    for kind, used, segments, results, given, _ in _standard_outline(recipe, types, unsigned):
        op = block.insert(
            kind.create(map(values.__getitem__, used), segments, results, dict(given))
        )
        op.location = place
        values += op.values
    return Region(block)


class Named(Structured):
    """An op with one output, whose body follows from its name and its element types."""

    syntax = _OPERANDS
    indexing: ClassVar[str] = ""
    arity: ClassVar[int] = 0
    """How many inputs it has, if `indexing` does not say."""
    computes: ClassVar[tuple[bodies.Recipe]]

    @classmethod
    def recipe(cls, properties: dict[str, Any]) -> tuple[bodies.Recipe, int]:
        """What builds the body, and from how many inputs."""
        return cls.computes[0], cls.arity or cls.indexing.count(",") + 1

    @classmethod
    def infer(cls, draft: Draft) -> None:
        inputs, outputs = draft.operands["inputs"], draft.operands["outputs"]
        recipe, arity = cls.recipe(draft.properties)
        if (len(inputs), len(outputs)) != (arity, 1):
            message = f"has {len(inputs)} inputs and {len(outputs)} outputs"
            raise draft.error(message, f"give {arity} in ins(...) and 1 in outs(...)")
        try:
            body = _standard_body(recipe, inputs + outputs, draft.properties, draft.location)
            draft.regions["body"] = [body]
        except bodies.NoSuchBodyError as error:
            raise draft.error(
                str(error), "change the element types, or use linalg.generic"
            ) from None

    def has_standard_body(self) -> bool:
        types = tuple(checks.types_of(self.body.entry.arguments))
        unsigned = self.properties.get("cast") == "cast_unsigned"
        recipe, _ = self.recipe(self.properties)
        try:
            return _outline(self.body) == _standard_outline(recipe, types, unsigned)
        except bodies.NoSuchBodyError:
            return False

    @property
    def maps(self) -> tuple[AffineMap, ...]:
        return _maps(self.indexing)

    @property
    def iterators(self) -> tuple[str, ...]:
        return _iterators(self.maps[-1])

    def verify_operands(self) -> None:
        checks.count(self, "outputs", self.segments[1], 1, "result")
        if self.segments[0] != (arity := self.recipe(self.properties)[1]):
            raise self.error(f"has {self.segments[0]} inputs, but takes {arity}")


class Pointwise(Named):
    """Computes each element of the output from the inputs' elements at the same place."""

    @property
    def maps(self) -> tuple[AffineMap, ...]:
        identity = AffineMap.identity(self.outputs[0].type.rank)
        return (identity,) * len(self.slots)


@dialect.op("copy")
class Copy(Pointwise):
    """The input, converted to the output's element type."""

    arity, computes = 1, (bodies.converted,)
    cast: Prop[str | None] = prop(_CAST, default=None)


@dialect.op("fill")
class Fill(Named):
    """Sets each element of the output to one scalar."""

    arity, computes = 1, (bodies.converted,)

    @property
    def maps(self) -> tuple[AffineMap, ...]:
        rank = self.outputs[0].type.rank
        return AffineMap(rank, 0, ()), AffineMap.identity(rank)

    def verify_operands(self) -> None:
        super().verify_operands()
        element = scalar_type(self.outputs[0].type)
        checks.is_type(self, "its value", self.inputs[0].type, element)


class Remappable(Named):
    """The program may give other maps than the usual, to transpose or repeat operands."""

    syntax = "{given_maps(indexing_maps)} " + _OPERANDS
    indexing_maps: Prop[tuple[AffineMap, ...] | None] = prop(MAPS, default=None)

    @classmethod
    def usual_maps(cls, rank: int, inputs: int) -> tuple[AffineMap, ...] | None:
        """For an output of this rank, and this many inputs."""
        return _maps(cls.indexing) if cls.indexing else None

    @classmethod
    def infer(cls, draft: Draft) -> None:
        super().infer(draft)
        rank, inputs = len(shape_of(draft.type_of("outputs"))), len(draft.operands["inputs"])
        draft.properties.setdefault("indexing_maps", cls.usual_maps(rank, inputs))

    @property
    def maps(self) -> tuple[AffineMap, ...]:
        given = self.indexing_maps
        return given or self.usual_maps(self.outputs[0].type.rank, len(self.inputs)) or ()

    def verify_operands(self) -> None:
        super().verify_operands()
        checks.count(self, "indexing maps", len(self.maps), len(self.slots), "operand")


class Product(Remappable):
    """Adds products of the inputs' elements, converted to the output's type, to the output."""

    arity, computes = 2, (bodies.product,)
    cast: Prop[str | None] = prop(_CAST, default=None)

    def verify_operands(self) -> None:
        super().verify_operands()
        if any(map.positions is None or map.dims != self.maps[0].dims for map in self.maps):
            raise self.error("needs maps whose results are distinct dimensions of the same loops")
        lhs, rhs, out = (map.used_dims for map in self.maps)
        if not self.indexing:
            if not (lhs & rhs) - out or (lhs ^ rhs) - out:
                raise self.error("needs a loop to sum over, and each such loop in both inputs")
            return
        usual = _maps(self.indexing)
        if not (lhs <= usual[0].used_dims and rhs <= usual[1].used_dims):
            raise self.error("has an input map with a loop that this input cannot depend on")
        if out != usual[2].used_dims or self.maps[0].dims != usual[0].dims:
            raise self.error("has an output map that changes which loops are summed")


@dialect.op("elementwise")
class Elementwise(Remappable):
    """The function `kind` of the inputs' elements."""

    syntax = "kind={full(kind)} {given_maps(indexing_maps)} " + _OPERANDS
    kind: Prop[str] = prop(
        codecs.spelled("#linalg.elementwise_kind<{}>", " ".join(bodies.ARITIES)), kw_only=True
    )

    @classmethod
    def recipe(cls, properties: dict[str, Any]) -> tuple[bodies.Recipe, int]:
        return bodies.elementwise(properties["kind"]), bodies.ARITIES[properties["kind"]]

    @classmethod
    def usual_maps(cls, rank: int, inputs: int) -> tuple[AffineMap, ...]:
        return (AffineMap.identity(rank),) * (inputs + 1)

    @property
    def iterators(self) -> tuple[str, ...]:
        return (PARALLEL,) * self.outputs[0].type.rank


class Windowed(Named):
    """Slides a window, the second input, over the first."""

    strides: Prop[DenseElements | None] = prop(codecs.DENSE, default=None)
    dilations: Prop[DenseElements | None] = prop(codecs.DENSE, default=None)

    def _steps(self, given: DenseElements | None) -> tuple[int, ...]:
        rank = sum(letter.isupper() for letter in _letters(self.indexing)[1])
        if given is None:
            return (1,) * rank
        if given.type.shape != (rank,) or given.type.element is not I64:
            raise self.error(f"needs strides and dilations of type tensor<{rank}xi64>")
        if min(steps := tuple(given.array().tolist())) < 1:
            raise self.error("needs positive strides and dilations")
        return steps

    @property
    def maps(self) -> tuple[AffineMap, ...]:
        return _maps(self.indexing, self._steps(self.strides), self._steps(self.dilations))


class PlainConvolution(Named):
    """A convolution with no batch, channels, strides or dilations."""

    @property
    def maps(self) -> tuple[AffineMap, ...]:
        ones = (1,) * self.indexing.index(",")
        return _maps(self.indexing, ones, ones)


NamedT = TypeVar("NamedT", bound=Named)


def _row(family: type[NamedT], name: str, indexing: str, recipe: bodies.Recipe) -> type[NamedT]:
    return dialect.row(family, name, indexing=indexing, computes=(recipe,))


Matmul = _row(Product, "matmul", "mk,kn->mn", bodies.product)
BatchMatmul = _row(Product, "batch_matmul", "bmk,bkn->bmn", bodies.product)
BatchReduceMatmul = _row(Product, "batch_reduce_matmul", "bmk,bkn->mn|bmnk", bodies.product)
Contract = dialect.row(Product, "contract")

_PRODUCTS = {
    "dot": "k,k->",
    "matvec": "mk,k->m",
    "vecmat": "k,kn->n",
    "batch_matvec": "bmk,bk->bm",
    "batch_vecmat": "bk,bkn->bn",
    "mmt4d": "mkiz,nkjz->mnij|mnkijz",
    "batch_mmt4d": "bmkiz,bnkjz->bmnij|bmnkijz",
}
_CONVOLUTIONS = {
    "conv_1d_nwc_wcf": "nwc,Wcf->nwf",
    "conv_1d_ncw_fcw": "ncw,fcW->nfw",
    "conv_2d_nhwc_hwcf": "nhwc,HWcf->nhwf",
    "conv_2d_nhwc_fhwc": "nhwc,fHWc->nhwf",
    "conv_2d_nchw_fchw": "nchw,fcHW->nfhw",
    "conv_2d_ngchw_fgchw": "ngchw,fgcHW->ngfhw",
    "conv_2d_ngchw_gfchw": "ngchw,gfcHW->ngfhw",
    "conv_2d_nhwgc_gfhwc": "nhwgc,gfHWc->nhwgf",
    "conv_3d_ndhwc_dhwcf": "ndhwc,DHWcf->ndhwf",
    "conv_3d_ncdhw_fcdhw": "ncdhw,fcDHW->nfdhw",
    "depthwise_conv_1d_nwc_wc": "nwc,Wc->nwc",
    "depthwise_conv_1d_ncw_cw": "ncw,cW->ncw|nwcW",
    "depthwise_conv_1d_nwc_wcm": "nwc,Wcm->nwcm",
    "depthwise_conv_2d_nhwc_hwc": "nhwc,HWc->nhwc",
    "depthwise_conv_2d_nchw_chw": "nchw,cHW->nchw|nhwcHW",
    "depthwise_conv_2d_nhwc_hwcm": "nhwc,HWcm->nhwcm",
    "depthwise_conv_3d_ndhwc_dhwc": "ndhwc,DHWc->ndhwc|ndhwDHWc",
    "depthwise_conv_3d_ncdhw_cdhw": "ncdhw,cDHW->ncdhw|ndhwDHWc",
    "depthwise_conv_3d_ndhwc_dhwcm": "ndhwc,DHWcm->ndhwcm|ndhwmDHWc",
}
_QUANTIZED_CONVOLUTIONS = """conv_2d_nhwc_hwcf conv_2d_nhwc_fhwc conv_2d_nchw_fchw
    conv_2d_ngchw_gfchw conv_2d_nhwgc_gfhwc conv_3d_ndhwc_dhwcf depthwise_conv_2d_nhwc_hwc
    depthwise_conv_2d_nhwc_hwcm"""
_POOLINGS = {
    "nwc": "sum max min max_unsigned min_unsigned",
    "ncw": "sum max",
    "nhwc": "sum max min max_unsigned min_unsigned",
    "nchw": "sum max",
    "ndhwc": "sum max min",
}
_FUNCTIONS = {"sum": "add", "max": "max_signed", "min": "min_signed"}
"""Where an op's name and its function's differ."""


def _define_rows() -> None:
    for name, indexing in _PRODUCTS.items():
        _row(Named, name, indexing, bodies.product)
    for name, plain in ("quantized_matmul", Matmul), ("quantized_batch_matmul", BatchMatmul):
        _row(Named, name, plain.indexing.replace("->", ",,->"), bodies.quantized_product)
    _row(Named, "fill_rng_2d", ",,->mn", bodies.random)
    for letters in "w", "hw", "dhw":
        indexing = f"{letters},{letters.upper()}->{letters}"
        _row(PlainConvolution, f"conv_{len(letters)}d", indexing, bodies.product)
    for name, indexing in _CONVOLUTIONS.items():
        _row(Windowed, name, indexing, bodies.product)
    for name in _QUANTIZED_CONVOLUTIONS.split():
        indexing = _CONVOLUTIONS[name].replace("->", ",,->")
        _row(Windowed, f"{name}_q", indexing, bodies.quantized_product)
    for layout, kinds in _POOLINGS.items():
        indexing = f"{layout},{layout.strip('nc').upper()}->{layout}"
        for kind in kinds.split():
            recipe = bodies.pooling(_FUNCTIONS.get(kind, kind))
            _row(Windowed, f"pooling_{layout}_{kind}", indexing, recipe)
    for function, arity in bodies.ARITIES.items():
        if function not in ("max_unsigned", "min_unsigned"):
            name = function.removesuffix("_signed")
            dialect.row(Pointwise, name, arity=arity, computes=(bodies.elementwise(function),))


_define_rows()
