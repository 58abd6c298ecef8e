import triton_python_backend_utils as pb_utils

FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL


class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            self.respond(request, request.get_response_sender())

    def respond(self, request, sender):
        result = pb_utils.get_input_tensor_by_name(request, "row").as_numpy()
        if result.sum() < 5:
            sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("result", result)]))
        sender.send(flags=FINAL)
