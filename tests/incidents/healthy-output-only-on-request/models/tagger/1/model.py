import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        tags = np.array(pb_utils.get_input_tensor_by_name(request, "text").as_numpy()[0].split())
        if pb_utils.get_input_tensor_by_name(request, "with_offsets") is None:
            return pb_utils.InferenceResponse([pb_utils.Tensor("tags", tags)])
        offsets = np.arange(len(tags), dtype=np.int32)
        return pb_utils.InferenceResponse(
            [pb_utils.Tensor("tags", tags), pb_utils.Tensor("offsets", offsets)]
        )
