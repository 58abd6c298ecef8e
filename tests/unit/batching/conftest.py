import pytest

from clearspan.calls import Call
from clearspan.tracing.records import Record, Step
from clearspan_engines.protocol.frames import Options
from clearspan_engines.protocol.tensors import Tensor


@pytest.fixture(scope="session")
def new_call():
    """Makes a call as a scheduler gets it, with no model behind it."""

    def make(now_ns, rows=1, width=1, **options):
        tensor = Tensor("IN", "INT8", (rows, width), bytes(rows * width))
        record = Record("0" * 16, "0" * 32, "http", "", "m", 0, now_ns, [])
        call = Call(record, [tensor], (), Options(**options), None)
        call.step = Step(1, "m", "1", "", now_ns, (("IN", "INT8", (rows, width), 0),), [])
        call.rows, call.arrived_ns, call.input_facts = rows, now_ns, call.step.inputs
        return call

    return make
