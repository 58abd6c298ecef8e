"""A model that a test answers for, and a factory of finished calls for testing call detectors."""

from types import SimpleNamespace

from clearspan.calls import Call
from clearspan.models.model import Model
from clearspan.tracing.recorder import Recorder
from clearspan_engines.protocol.frames import Options, Response
from clearspan_engines.protocol.signature import Signature, TensorSpec

from .fake_process import numbers, tensors


class ScriptedCall:
    """The execution of one call to a `ScriptedModel`."""

    def __init__(self, model, call):
        self.call = call
        self.inputs = numbers(call.inputs)
        self.is_paused = False
        self._model = model

    def send(self, *, final=False, **values):
        """Respond with those of the values that were asked for. With none, send only the end."""
        asked = {k: v for k, v in values.items() if k in (self.call.outputs or values)}
        self.respond(Response(0, tensors(**asked) if values else None, None, final))

    def finish(self, **values):
        self.send(final=True, **values)

    def fail(self, finding):
        self.respond(Response(0, None, finding))

    def respond(self, response):
        if response.final:
            self._model.running.remove(self)
        self.call.respond(response)

    def cancel(self):
        self._model.running.remove(self)
        self._model.cancelled += 1

    def pause(self, paused):
        self.is_paused = paused


class ScriptedModel(Model):
    """Lists its calls in `running`. It gives each to `on_start`, which may answer at once."""

    def __init__(self, signature, recorder, on_start=None):
        super().__init__(signature, None, "", recorder)
        self.on_start = on_start
        self.running = []
        self.cancelled = 0

    def _start(self, call, now_ns):
        call.execution = execution = ScriptedCall(self, call)
        self.running.append(execution)
        if self.on_start:
            self.on_start(execution)


def signature(name="m", inputs=("IN",), outputs=("OUT",), *, optional=(), decoupled=False):
    """Make the signature of a model whose tensors are all INT32 lists."""

    def specs(names):
        where = f"{name}/config.pbtxt:1"
        return {n: TensorSpec(n, "INT32", (-1,), None, n in optional, where=where) for n in names}

    return Signature(name, "1", specs(inputs), specs(outputs), 0, decoupled)


def finished_call(model_signature, *responses, findings=(), **fields):
    """Make a call as a `CallDetector` gets it, with all its responses recorded.

    Each response maps the names of outputs to numbers or lists. `findings` were reported before
    the end. `fields` replace those of the call, such as `outputs`, `options` or `origin`.
    """
    recorder = Recorder(SimpleNamespace(write=lambda *_, **__: None), lambda _: None)
    defaults = {
        "record": recorder.begin("http", "/infer", model_signature.model),
        "inputs": tensors(**dict.fromkeys(model_signature.inputs, 1)),
        "outputs": (),
        "options": Options(),
        "receiver": SimpleNamespace(respond=lambda _: None),
    }
    call, model = Call(**defaults | fields), ScriptedModel(model_signature, recorder)
    model.submit(call)
    for finding in findings:
        model.report(call, finding)
    for values in responses:
        # None is marked final, since the model would then run the real detectors first.
        call.respond(Response(0, tensors(**values), None, False))
    return call
