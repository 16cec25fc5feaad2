"""The runtime's calls of the driver, against a stand-in that runs launches in the simulator."""

import gc
import sys

import ml_dtypes
import numpy as np
import pytest
from on_gpu import needs_ptxas

import terrace
from terrace.backends.cuda import ptxas
from terrace.backends.cuda.runtime import bindings
from terrace.backends.cuda.runtime.dlpack import DeviceArray

pytest.importorskip("cuda.bindings", reason="the cuda extra is not installed")
pytestmark = needs_ptxas

WEIGHTS = np.arange(64, dtype=np.float32).reshape(8, 8) % 5
TWO_LAYERS = f"""
func.func @main(%x: tensor<4x8xf32>) -> tensor<4x8xf32> {{
  %w = arith.constant dense<{WEIGHTS.tolist()}> : tensor<8x8xf32>
  %z = arith.constant dense<0.0> : tensor<4x8xf32>
  %h = linalg.matmul ins(%x, %w : tensor<4x8xf32>, tensor<8x8xf32>)
                     outs(%z : tensor<4x8xf32>) -> tensor<4x8xf32>
  %y = linalg.matmul ins(%h, %w : tensor<4x8xf32>, tensor<8x8xf32>)
                     outs(%z : tensor<4x8xf32>) -> tensor<4x8xf32>
  return %y : tensor<4x8xf32>
}}"""
DOUBLE = """
func.func @main(%x: tensor<?x?xT>) -> tensor<?x?xT> {
  %y = linalg.add ins(%x, %x : tensor<?x?xT>, tensor<?x?xT>) outs(%x : tensor<?x?xT>)
    -> tensor<?x?xT>
  return %y : tensor<?x?xT>
}"""
X = np.arange(32, dtype=np.float32).reshape(4, 8)


@pytest.fixture
def driver(monkeypatch):
    from stand_in_driver import StandIn

    stand_in = StandIn().install(monkeypatch.setattr)
    yield stand_in
    assert not stand_in.contexts


def compiled(text, **options):
    return terrace.compile(terrace.parse(text.replace("xT>", "xf32>")), target="cuda", **options)


def on_device(program, array, skew=0):
    device = program._host.device
    with device.using(None):
        address = device.allocate(array.nbytes + skew) + skew
        device.upload(address, array.reshape(-1).view(np.uint8))
    return DeviceArray(device, address, array.shape, array.dtype)


def test_later_calls_upload_no_weights_allocate_nothing_and_launch_one_graph(driver):
    program = compiled(TWO_LAYERS)
    first = program(X)
    assert driver.calls["cuLaunchKernel"] >= 2
    driver.calls.clear()
    driver.uploaded = 0
    for step in (1, 2, 3):
        assert np.array_equal(program(X + step), (X + step) @ WEIGHTS @ WEIGHTS)
    assert np.array_equal(first, X @ WEIGHTS @ WEIGHTS)
    assert driver.uploaded == 3 * X.nbytes
    names = "cuMemAlloc", "cuLaunchKernel", "cuGraphInstantiate", "cuGraphLaunch"
    assert [driver.calls[name] for name in names] == [0, 0, 1, 3]


def test_device_tensors_come_and_go_without_a_copy(driver):
    program = compiled(TWO_LAYERS)
    inputs = [on_device(program, X + step) for step in range(4)]
    results = [program(inputs[0])]
    driver.uploaded = 0
    results += [program(x) for x in inputs[1:]]
    assert driver.uploaded == 0 and driver.calls["cuGraphExecKernelNodeSetParams"]
    for step, result in enumerate(results):
        assert result.__dlpack_device__() == (2, 0)
        assert np.array_equal(np.asarray(result), (X + step) @ WEIGHTS @ WEIGHTS)


def test_a_capsule_keeps_its_memory_and_then_all_is_given_back(driver):
    program = compiled(DOUBLE.replace("xT>", "xbf16>"))
    x = X.astype(ml_dtypes.bfloat16)
    doubled = program(on_device(program, x))

    class Capsule:
        capsule, __dlpack_device__ = doubled.__dlpack__(), staticmethod(lambda: (2, 0))

        def __dlpack__(self, stream):
            return self.capsule

    del doubled
    program(x), program(x)
    assert np.array_equal(np.asarray(program(Capsule())), 4 * x)
    del program, Capsule
    gc.collect(), gc.collect()
    assert (driver.allocated, driver.retained) == (0, 0)


@pytest.mark.parametrize("layout", ["misaligned", "transposed"])
def test_a_device_tensor_may_have_any_layout(driver, layout):
    program = compiled(DOUBLE)
    tensor, want = on_device(program, X, skew=4 * (layout == "misaligned")), X
    if layout == "transposed":
        tensor.shape, tensor.strides, want = (8, 4), (1, 8), X.T
    assert np.array_equal(np.asarray(program(tensor)), 2 * want)


@pytest.mark.parametrize("donate", [[], [0]])
def test_only_a_donated_device_tensor_is_overwritten(driver, donate):
    program = compiled(
        """func.func @main(%x: tensor<4x8xf32>) -> tensor<4x8xf32> {
          %y = arith.addf %x, %x : tensor<4x8xf32>
          return %y : tensor<4x8xf32>
        }""",
        donate=donate,
    )
    for _ in range(2):
        result = program(tensor := on_device(program, X))
        assert np.array_equal(np.asarray(result), 2 * X)
        assert np.array_equal(np.asarray(tensor), 2 * X if donate else X)
        assert (result.address == tensor.address) == bool(donate)


def test_a_donated_tensor_that_no_kernel_takes_comes_back_wherever_it_lay(driver):
    program = compiled(
        """func.func @main(%x: tensor<4x8xf32>, %y: tensor<4x8xf32>)
            -> (tensor<4x8xf32>, tensor<4x8xf32>) {
          %z = arith.addf %y, %y : tensor<4x8xf32>
          return %x, %z : tensor<4x8xf32>, tensor<4x8xf32>
        }""",
        donate=[0],
    )
    for step, place in enumerate([on_device, on_device, lambda _, x: x, on_device]):
        same, doubled = program(place(program, X + step), X)
        assert np.array_equal(np.asarray(same), X + step)
        assert np.array_equal(np.asarray(doubled), 2 * X)


def test_all_work_goes_to_the_callers_stream(driver):
    program, asked = compiled(TWO_LAYERS), []
    tensor = on_device(program, X)

    class Producer:
        __dlpack_device__ = tensor.__dlpack_device__

        def __dlpack__(self, stream):
            asked.append(stream)
            return tensor.__dlpack__()

    driver.streams.clear()
    program(Producer(), stream=0x77), program(Producer(), stream=0x77)
    assert driver.streams == {0x77}
    program(Producer())
    assert asked == [0x77, 0x77, 1]
    with pytest.raises(terrace.InputError, match="is not a CUDA stream"):
        program(X, stream="fast")


def test_a_wrong_device_tensor_is_refused(driver):
    program = compiled(TWO_LAYERS)
    with pytest.raises(terrace.InputError, match=r"shape \(8, 4\)"):
        program(on_device(program, X.reshape(8, 4)))
    with pytest.raises(terrace.InputError, match="got an array of int32"):
        program(on_device(program, X.astype(np.int32)))
    elsewhere = type("Elsewhere", (), {"__dlpack_device__": lambda _: (2, 1)})()
    with pytest.raises(terrace.InputError, match="lies on GPU 1"):
        program(elsewhere)


def test_changing_shapes_do_not_pile_up_memory(driver):
    program = compiled(DOUBLE)
    for rows in range(1, 30):
        x = np.ones((rows, 64), np.float32)
        assert np.array_equal(program(x), 2 * x)
    assert driver.allocated < 5 * x.nbytes


def test_much_shared_memory_is_asked_for(driver):
    program = compiled("""
    func.func @main(%out: memref<1xindex>) {
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %far = arith.constant 9999 : index
      gpu.launch blocks(%a, %b, %c) in (%d = %c1, %e = %c1, %f = %c1)
                 threads(%g, %h, %i) in (%j = %c1, %k = %c1, %l = %c1)
                 workgroup(%s: memref<10000xindex, 3>) {
        memref.store %far, %s[%far] : memref<10000xindex, 3>
        gpu.barrier
        %v = memref.load %s[%far] : memref<10000xindex, 3>
        memref.store %v, %out[%c0] : memref<1xindex>
        gpu.terminator
      }
      return
    }""")
    program(out := np.zeros(1, np.int64))
    assert out[0] == 9999 and driver.calls["cuFuncSetAttribute"] == 1


def test_too_little_memory(driver):
    program, driver.capacity = compiled(DOUBLE), 3000
    with pytest.raises(terrace.ExecutionError, match=r"(?s)allocating 4096 bytes.*smaller inputs"):
        program(np.ones((32, 32), np.float32))
    assert np.array_equal(program(X), 2 * X)


def test_a_failed_launch_points_at_its_line(driver):
    program = compiled(DOUBLE)
    driver.failures["cuLaunchKernel"] = "LAUNCH_OUT_OF_RESOURCES"
    with pytest.raises(terrace.ExecutionError, match="LAUNCH_OUT_OF_RESOURCES") as caught:
        program(X)
    assert caught.value.location.line == 3
    driver.failures = {"cuStreamSynchronize": "ILLEGAL_ADDRESS"}
    with pytest.raises(terrace.ExecutionError, match=r"(?s)ILLEGAL_ADDRESS.*cuda-sim"):
        program(X)


def test_the_architecture_follows_the_gpu(driver):
    driver.capability, driver.shared = (8, 6), 99 << 10
    assert bindings.local_gpu().arch == "sm_86"
    with pytest.raises(terrace.UnsupportedError, match="cannot run code for sm_80"):
        compiled(DOUBLE, arch="sm_80")
    driver.capability = 7, 5
    with pytest.raises(terrace.UnsupportedError, match="is an sm_75"):
        compiled(DOUBLE)


def test_no_gpu_and_no_ptxas(driver, monkeypatch):
    monkeypatch.setattr(ptxas, "find", lambda: None)
    with pytest.raises(terrace.UnsupportedError, match="no ptxas"):
        compiled(DOUBLE)
    driver.failures["cuInit"] = "NO_DEVICE"
    with pytest.raises(terrace.UnsupportedError, match=r"(?s)NO_DEVICE.*cuda-sim"):
        compiled(DOUBLE)


def test_a_driver_that_lacks_a_function_of_the_bindings(driver):
    def missing(*_):
        raise RuntimeError('Function "cuModuleLoadData" not found')

    driver.cuModuleLoadData = missing
    with pytest.raises(terrace.UnsupportedError, match="update the driver"):
        compiled(DOUBLE)


def test_no_driver_and_no_bindings(monkeypatch):
    if not bindings.local_gpu():
        with pytest.raises(terrace.UnsupportedError, match="CUDA driver"):
            compiled(DOUBLE)
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
    with pytest.raises(terrace.UnsupportedError, match="pip install cuda-bindings"):
        compiled(DOUBLE)
