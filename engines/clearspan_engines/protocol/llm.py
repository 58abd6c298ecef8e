"""The tensors of a vLLM model: those of Triton's vLLM backend, and our own for the OpenAI API."""

# Each name maps to the protocol's datatype, and the size of the tensor's one dimension.
INPUTS = {
    "text_input": ("BYTES", 1),
    "image": ("BYTES", -1),
    "stream": ("BOOL", 1),
    "sampling_parameters": ("BYTES", 1),
    "exclude_input_in_output": ("BOOL", 1),
    "return_finish_reason": ("BOOL", 1),
    "return_cumulative_logprob": ("BOOL", 1),
    "return_logprobs": ("BOOL", 1),
    "return_num_input_tokens": ("BOOL", 1),
    "return_num_output_tokens": ("BOOL", 1),
    "embedding_request": ("BYTES", 1),
    "messages": ("BYTES", 1),
    "openai_route": ("BYTES", 1),
    "openai_request": ("BYTES", 1),
    "openai_content_type": ("BYTES", 1),
}
REQUIRED_INPUT = "text_input"
OUTPUTS = {
    "text_output": ("BYTES", -1),
    "finish_reason": ("BYTES", -1),
    "cumulative_logprob": ("FP32", -1),
    "logprobs": ("BYTES", -1),
    "num_input_tokens": ("UINT32", 1),
    "num_output_tokens": ("UINT32", -1),
    "openai_response": ("BYTES", 1),
}
# This is the `finish_reason` of a choice that is still being generated.
UNFINISHED = "None"
