"""`model_warmup`: runs sample requests through an instance before it serves."""

import asyncio
import math
from time import monotonic_ns
from typing import Any

import numpy as np
from msgspec.structs import replace

from clearspan_engines.findings.catalogue.workers import LOAD_FAILED
from clearspan_engines.findings.finding import Fault, Finding
from clearspan_engines.protocol.frames import Executed, Options, Response
from clearspan_engines.protocol.signature import Signature, TensorSpec, fits, recast
from clearspan_engines.protocol.tensors import (
    DTYPES,
    FLOAT_TYPES,
    Tensor,
    narrow_to_bf16,
    to_bytes,
    unpack_elements,
)

from ...batching.controls import zeros
from ...batching.scheduler import Dispatch
from ...calls import Call
from ...models.model import Model
from ...tracing.recorder import Recorder
from ...tracing.records import Origin, Record
from ...workers.instance import Instance, InstanceOwner, SentBatch
from ..config.schema import protocol_type
from ..model_source import ModelSource


async def warm_up(
    instance: Instance,
    recorder: Recorder,
    source: ModelSource,
    signature: Signature,
    record: Record,
) -> None:
    """Run each sample, or raise Fault. The calls show in the load's trace, but in no statistic."""
    for position, sample in enumerate(source.config.model_warmup):
        if not sample.batch_size:  # Triton skips such a sample too.
            continue
        where = source.where("model_warmup", position)
        try:
            inputs = sample_inputs(source, signature, sample)
            runner = _WarmupModel(_with_controls(signature, source, inputs), recorder)
            rows = sample.batch_size if signature.max_batch_size else 1
            for _ in range(max(1, sample.count)):
                await runner.run(instance, record, inputs, rows, Origin("warmup", where=where))
        except (Fault, OSError, ValueError) as error:
            raise warm_up_failure(source, signature, position, error) from error


def sample_inputs(source: ModelSource, signature: Signature, sample: Any) -> list[Tensor]:
    """Make the inputs of one request of a sample. Raises OSError or ValueError."""
    return [_sample_tensor(source, signature, *item) for item in sample.inputs.items()]


def warm_up_failure(
    source: ModelSource, signature: Signature, position: int, error: Exception
) -> Fault:
    """Make the fault that ends a load, because the sample at a position has failed."""
    name, where = source.config.model_warmup[position].name, source.where("model_warmup", position)
    cause = error.finding if isinstance(error, Fault) else None
    finding = LOAD_FAILED(
        f"model `{source.name}` failed to load: warm-up `{name}` failed: {error}",
        cause.hint if cause else "check the sample's `input_data_file`",
        model=source.name,
        version=signature.version,
        where=cause.context.get("where", where) if cause else where,
    )
    return Fault(finding.with_origin_of(cause) if cause else finding)


class _WarmupModel(Model, InstanceOwner):
    """Stands in for the model as the instance's owner, and is its own calls' receiver."""

    def __init__(self, signature: Signature, recorder: Recorder) -> None:
        super().__init__(signature, None, "", recorder)
        self._changed = asyncio.Event()
        self._error: Finding | None = None

    async def run(
        self, instance: Instance, record: Record, inputs: list[Tensor], rows: int, origin: Origin
    ) -> None:
        """Run one batch with `rows` copies of the inputs, and wait for it. Raises Fault."""
        instance.owner = self
        calls = [Call(record, inputs, (), Options(), self, origin=origin) for _ in range(rows)]
        for call in calls:
            self.submit(call)
        if self._error is None:
            instance.run(Dispatch(calls, "warmup"), monotonic_ns())
            instance.flush()
        while self._error is None and (self.open_calls or instance.batches):
            self._changed.clear()
            await self._changed.wait()
        if self._error is not None:
            raise Fault(self._error)

    def executed(self, batch: SentBatch, frame: Executed) -> None:
        # One iteration is enough to warm a model that reschedules its requests.
        for sent in batch.members:
            if sent.id in frame.rescheduled:
                sent.instance.cancel(sent)
        self._changed.set()

    def instance_lost(
        self, instance: Instance, cause: Finding | None, begun: list[Call], unbegun: list[Call]
    ) -> None:
        self._error = cause
        self._changed.set()

    def report(self, call: Call, finding: Finding) -> bool:
        """Record nothing: samples make NaN in healthy models, and `warm_up` reports errors."""
        return True

    def _start(self, call: Call, now_ns: int) -> None:
        call.step.queued = True

    def respond(self, response: Response) -> None:
        self._error = self._error or response.error
        self._changed.set()


def _with_controls(signature: Signature, source: ModelSource, inputs: list[Tensor]) -> Signature:
    """Let a sample for a sequence model bring the controls and state that the batcher would add."""
    if not source.config.HasField("sequence_batching"):
        return signature
    given = {t.name: TensorSpec(t.name, t.datatype, (-1,) * len(t.shape)) for t in inputs}
    return replace(signature, inputs=given | signature.inputs)


def _sample_tensor(source: ModelSource, signature: Signature, name: str, sample: Any) -> Tensor:
    datatype = protocol_type(sample.data_type)
    shape = (*((1,) if signature.max_batch_size else ()), *sample.dims)
    spec = signature.inputs.get(name)
    reshape = spec.reshape if spec else None
    if spec and reshape is not None and not fits(shape, spec.shape) and fits(shape, reshape):
        shape = recast(shape, reshape, spec.shape)
    tensor = zeros(name, datatype, shape)
    if sample.input_data_file:
        data = (source.directory / "warmup" / sample.input_data_file).read_bytes()
        if datatype == "BYTES" and len(unpack_elements(data)) != math.prod(shape):
            raise ValueError(f"{sample.input_data_file} does not hold {math.prod(shape)} elements")
        tensor.data = data if datatype == "BYTES" else data[: len(tensor.data)]
    elif sample.random_data and datatype != "BYTES":  # As in Triton, random strings are empty.
        # The values are small, since random bits would be NaN as floats and out of range as
        # indices.
        values = np.random.default_rng().random(shape) * (1 if datatype in FLOAT_TYPES else 2)
        array = narrow_to_bf16(values) if datatype == "BF16" else values.astype(DTYPES[datatype])
        tensor.data = to_bytes(array, datatype)
    return tensor
