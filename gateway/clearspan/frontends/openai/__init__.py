"""The OpenAI API, as a translation to and from the tensors of a vLLM model."""
