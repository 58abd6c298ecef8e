"""The tiny Python model. On a GPU, its inputs go to the device's memory and back before it runs.

It calls the CUDA driver itself, since a Python model can count on no library but numpy.
"""

import ctypes

import numpy as np
import triton_python_backend_utils as pb_utils


def call(function, *arguments):
    if result := getattr(ctypes.CDLL("libcuda.so.1"), function)(*arguments):
        raise RuntimeError(f"{function} returned CUDA error {result}")


def through_gpu(array):
    memory, size, copy = ctypes.c_uint64(), ctypes.c_size_t(array.nbytes), np.zeros_like(array)
    call("cuMemAlloc_v2", ctypes.byref(memory), size)
    call("cuMemcpyHtoD_v2", memory, ctypes.c_void_p(array.ctypes.data), size)
    call("cuMemcpyDtoH_v2", ctypes.c_void_p(copy.ctypes.data), memory, size)
    call("cuMemFree_v2", memory)
    return copy


class TritonPythonModel:
    def initialize(self, args):
        self.context = None
        if args["model_instance_kind"] == "GPU":
            device, self.context = ctypes.c_int(), ctypes.c_void_p()
            call("cuInit", 0)
            call("cuDeviceGet", ctypes.byref(device), int(args["model_instance_device_id"]))
            call("cuDevicePrimaryCtxRetain", ctypes.byref(self.context), device)

    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        names = ("image", "kernel", "matrix")
        arrays = [pb_utils.get_input_tensor_by_name(request, name).as_numpy() for name in names]
        if self.context is not None:
            call("cuCtxSetCurrent", self.context)
            arrays = map(through_gpu, arrays)
        image, kernel, matrix = arrays
        windows = np.lib.stride_tricks.sliding_window_view(image, kernel.shape[2:], axis=(2, 3))
        result = np.maximum(np.einsum("ncyxij,kcij->nkyx", windows, kernel), 0) @ matrix
        return pb_utils.InferenceResponse([pb_utils.Tensor("result", result)])
