import triton_python_backend_utils as pb_utils

FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL


class TritonPythonModel:
    def initialize(self, args):
        self.sessions = {}

    async def execute(self, requests):
        for request in requests:
            self.sessions[request.request_id()] = b"x" * (2 << 20)
            chunk = pb_utils.get_input_tensor_by_name(request, "count").as_numpy()
            request.get_response_sender().send(
                pb_utils.InferenceResponse([pb_utils.Tensor("chunk", chunk)]), flags=FINAL
            )
