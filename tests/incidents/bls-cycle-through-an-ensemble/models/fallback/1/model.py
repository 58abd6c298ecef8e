import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        row = pb_utils.get_input_tensor_by_name(request, "row").as_numpy()
        call = pb_utils.InferenceRequest(
            model_name="router",
            inputs=[pb_utils.Tensor("row", row)],
            requested_output_names=["result"],
        )
        return call.exec()
