"""vLLM and the OpenAI API. A package, so that its modules can share one engine."""
