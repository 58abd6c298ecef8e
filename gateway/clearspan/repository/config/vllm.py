"""Completes a vLLM model's config. It needs no worker, so `check` can follow ensembles into it."""

from clearspan_engines.protocol import llm

from .schema import ModelConfig


def complete_vllm_config(config: ModelConfig) -> None:
    """Add the tensors that the config lacks. Doing it again changes nothing."""
    config.model_transaction_policy.decoupled = True
    for tensors, standard in ((config.input, llm.INPUTS), (config.output, llm.OUTPUTS)):
        declared = {tensor.name for tensor in tensors}
        for name, (datatype, size) in standard.items():
            if name in declared:
                continue
            data_type = "TYPE_STRING" if datatype == "BYTES" else f"TYPE_{datatype}"
            tensor = tensors.add(name=name, data_type=data_type, dims=[size])
            if standard is llm.INPUTS and name != llm.REQUIRED_INPUT:
                tensor.optional = True
