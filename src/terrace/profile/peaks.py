"""This machine's limits, measured on the thread pool that programs run on."""

import ctypes
import time

from terrace import system
from terrace.backends.cpu import jit, runtime
from terrace.target import CpuTarget

_SUMS = 12  # Enough independent chains for any core, and few enough for 16 registers.
_STREAMS = 4
_TRIPS = 1 << 16
_LARGEST = 512 << 20
_SECONDS = 0.03


class Peaks:
    """Each figure is the best of several short runs, since interference only ever slows one."""

    def __init__(self, target: CpuTarget, threads: int) -> None:
        self._threads, self._width = threads, target.vector_bytes
        objects = jit.compile_objects([_source(target)], target)
        self._library = runtime.load(objects, ["repeat", "multiply", "read", "copy"])
        word, pointer = ctypes.c_int64, ctypes.c_void_p
        signature = ctypes.CFUNCTYPE(None, pointer, pointer, ctypes.c_int32, word)
        self._repeat = signature(self._library.address("repeat"))
        self._bandwidths: dict[int, float] = {}
        operations = 2 * _SUMS * (self._width // 4) * _TRIPS * threads
        self.operations = operations / self._seconds("multiply", 0, _TRIPS, 4)
        """Operations a second on f32, of which a multiply-add is two."""

    def bandwidth(self, footprint: int) -> float:
        """Bytes a second, reading or copying about `footprint` bytes over and over."""
        size = min(1 << max(footprint.bit_length() - 1, 16), _LARGEST)
        if size not in self._bandwidths:
            step = _STREAMS * self._width * self._threads
            trips = max(1, size // step)
            data = system.allocate(trips * step)
            data[:] = 0
            repeats = max(1, (16 << 20) // size)
            seconds = (self._seconds(t, data.ctypes.data, trips, repeats) for t in ("read", "copy"))
            self._bandwidths[size] = data.nbytes / min(seconds)
        return self._bandwidths[size]

    def _seconds(self, task: str, data: int, trips: int, repeats: int) -> float:
        arguments, times = (ctypes.c_int64 * 2)(data, trips), list[float]()
        while len(times) < 3 or sum(times) < _SECONDS:
            start = time.perf_counter()
            self._repeat(self._library.address(task), arguments, self._threads, repeats)
            times.append(time.perf_counter() - start)
        return min(times) / repeats


def _source(target: CpuTarget) -> str:
    """Three tasks, each of which takes its memory and a number of trips, and their launcher."""
    width, vector = target.vector_bytes, f"<{target.vector_bytes // 4} x float>"
    multiply: list[str] = []
    for n in range(_SUMS):
        multiply.append(f"%sum{n} = phi {vector} [splat (float {n}.0), %entry], [%next{n}, %trip]")
    for n in range(_SUMS):
        factors = f"{vector} %sum{n}, {vector} splat (float 0.5), {vector} splat (float 1.0)"
        multiply.append(f"%next{n} = call {vector} @llvm.fmuladd({factors})")
    kept = [f"store volatile {vector} %next{n}, ptr %scratch" for n in range(_SUMS)]
    places: list[str] = []
    for n in range(_STREAMS):
        places += (
            f"%before{n} = mul i64 %all, {n}",
            f"%index{n} = add i64 %before{n}, %at",
            f"%place{n} = getelementptr [{width} x i8], ptr %own, i64 %index{n}",
        )
    loads = [f"%x{n} = load volatile {vector}, ptr %place{n}" for n in range(_STREAMS)]
    half = _STREAMS // 2
    stores = [f"store volatile {vector} %x{n}, ptr %place{half + n}" for n in range(half)]
    return f"""{runtime.LAUNCH_DECLARATION}
{_task("multiply", width, multiply, kept)}
{_task("read", width, places + loads, [])}
{_task("copy", width, places + loads[:half] + stores, [])}
define void @repeat(ptr %task, ptr %arguments, i32 %threads, i64 %repeats) {{
entry:
  %tasks = zext i32 %threads to i64
  br label %launch
launch:
  %done = phi i64 [0, %entry], [%more, %launch]
  call i32 @{runtime.LAUNCH}(ptr %task, ptr %arguments, i64 %tasks, i64 {width}, i32 %threads)
  %more = add i64 %done, 1
  %again = icmp ult i64 %more, %repeats
  br i1 %again, label %launch, label %end
end:
  ret void
}}
"""


def _task(name: str, width: int, body: list[str], after: list[str]) -> str:
    """A task that is handed several numbers runs `%all` their trips as one loop."""
    trip, done = "\n  ".join(body), "\n  ".join(after)
    return f"""define i32 @{name}(ptr %arguments, i64 %begin, i64 %end, ptr %scratch) {{
entry:
  %data = load ptr, ptr %arguments
  %trips.at = getelementptr i64, ptr %arguments, i64 1
  %trips = load i64, ptr %trips.at
  %first = mul i64 %begin, %trips
  %own = getelementptr [{_STREAMS * width} x i8], ptr %data, i64 %first
  %tasks = sub i64 %end, %begin
  %all = mul i64 %tasks, %trips
  br label %trip
trip:
  %at = phi i64 [0, %entry], [%following, %trip]
  {trip}
  %following = add i64 %at, 1
  %again = icmp ult i64 %following, %all
  br i1 %again, label %trip, label %done
done:
  {done}
  ret i32 0
}}"""
