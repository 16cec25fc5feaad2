"""The rule for calls. The only function that there is to call is the driver's `vprintf`."""

import re

import numpy as np

from terrace.backends.cuda.simulator.accesses import gather
from terrace.backends.cuda.simulator.decoding import TYPES, Decoder, DType, Run, rule
from terrace.backends.cuda.simulator.hazards import Array
from terrace.backends.cuda.simulator.lanes import Lanes
from terrace.backends.cuda.simulator.memory import padded
from terrace.printing import printf_text

_CONVERSION = re.compile(r"%[-+ #\d.h]*([ljzt]*)(.)", re.DOTALL)


def _printed(lanes: Lanes, lane: Array, start: int, arguments: int) -> tuple[str, int]:
    """What one thread prints, and from how many arguments. Each lies aligned to its size."""

    def fetch(address: int, dtype: DType) -> Array:
        access = lanes.access(np.array([address]), dtype.itemsize, lane)
        return gather(lanes, None, access, watched=False).view(dtype)[0]

    text = bytearray()
    while byte := fetch(start + len(text), TYPES["u8"]):
        text.append(int(byte))
    format, values = text.decode(errors="replace"), list[Array]()
    for long, letter in _CONVERSION.findall(format):
        if letter != "%":
            dtype = TYPES["f64" if letter in "eEfFgG" else "s64" if long else "s32"]
            arguments = padded(arguments, dtype.itemsize) + dtype.itemsize
            values.append(fetch(arguments - dtype.itemsize, dtype))
    return printf_text(format, values), len(values)


@rule("call")
def call(d: Decoder) -> Run:
    d.take("uni")
    result, callee, given = d.operands(3)
    if callee != "vprintf":
        raise d.unknown()
    write = d.writer(d.elements(result, 1)[0], TYPES["s32"])
    reads = [d.reader(name, TYPES["s64"]) for name in d.elements(given, 2)]

    def run(lanes: Lanes) -> None:
        counts = np.zeros(lanes.count, np.int32)
        for lane in lanes.active[:, None]:
            start, arguments = (int(lanes.pick(read(lanes), lane)[0]) for read in reads)
            text, counts[lane] = _printed(lanes, lane, start, arguments)
            lanes.launch.write(text)
        write(lanes, counts)

    return run
