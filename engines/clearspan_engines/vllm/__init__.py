"""The vLLM engine, behind the tensors of Triton's vLLM backend."""
