import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        vector = pb_utils.get_input_tensor_by_name(request, "vector").as_numpy()
        with np.errstate(all="ignore"):
            unit_vector = vector / np.sqrt((vector * vector).sum())
        inputs = [pb_utils.Tensor("unit_vector", unit_vector)]
        call = pb_utils.InferenceRequest(
            model_name="index", inputs=inputs, requested_output_names=["nearest"]
        )
        return call.exec()
