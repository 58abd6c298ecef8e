import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        readings = pb_utils.get_input_tensor_by_name(request, "readings").as_numpy() / 10
        call = pb_utils.InferenceRequest(
            model_name="filler",
            inputs=[pb_utils.Tensor("readings", readings)],
            requested_output_names=["filled"],
        )
        return call.exec()
