"""Copies a model's own OpenTelemetry spans into the traces of the requests that it is serving.

Nothing happens until the model imports OpenTelemetry. Then each of the SDK's providers gets one
more processor, and a tracer that has no provider borrows ours. The global provider stays the
model's to set.
"""

import functools
import importlib
import os
import sys
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec
from time import monotonic_ns, time_ns
from typing import Any

from ...findings.finding import clip
from ...protocol.events import span_event
from ..reporter import Reporter
from ..state import active_batch

_MAX_OPEN_SPANS = 4096
_MAX_ATTRIBUTES = 32
_MAX_ITEMS = 16
_MAX_TEXT_CHARS = 256


def capture_spans(reporter: Reporter) -> None:
    """Patch OpenTelemetry's modules now if they are loaded, and otherwise when they are."""
    patches: dict[str, Callable[[Any], None]] = {
        "opentelemetry.trace": _lend_provider,
        "opentelemetry.sdk.trace": functools.partial(_join_providers, _SpanCopier(reporter)),
    }
    for name in patches.keys() & sys.modules.keys():  # Auto-instrumentation imports them early.
        patches.pop(name)(sys.modules[name])
    sys.meta_path.insert(0, _AfterImport(patches))


class _AfterImport:
    """An import hook that patches modules once they have run."""

    def __init__(self, patches: dict[str, Callable[[Any], None]]) -> None:
        self._patches = patches

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        patch = self._patches.get(name)
        if patch is None:
            return None
        finders = (f for f in sys.meta_path if f is not self and hasattr(f, "find_spec"))
        spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        if spec is not None and spec.loader is not None:
            loader: Any = spec.loader
            run = loader.exec_module

            def run_and_patch(module: Any) -> None:
                run(module)
                if module.__name__ == name:  # A loader may serve other modules too.
                    patch(module)

            loader.exec_module = run_and_patch
        return spec


def _lend_provider(api: Any) -> None:
    """Have a ProxyTracer, which `get_tracer` gives while no provider is set, use ours."""
    find_tracer = getattr(getattr(api, "ProxyTracer", None), "_tracer", None)
    if isinstance(find_tracer, property):

        def find_or_borrow(proxy: Any) -> Any:
            tracer = find_tracer.__get__(proxy)
            return (_our_tracer() or tracer) if isinstance(tracer, api.NoOpTracer) else tracer

        api.ProxyTracer._tracer = property(find_or_borrow)


@functools.cache
def _our_tracer() -> Any:
    try:
        sdk = importlib.import_module("opentelemetry.sdk.trace")
    except ImportError:
        return None
    # OTEL_TRACES_SAMPLER is about export, and every request is recorded. The default resource is
    # detected on a pool, whose jobs would show as the model's futures.
    resource = sdk.Resource.get_empty()
    # OTEL_SDK_DISABLED is also about export, and this provider exports nothing.
    disabled = os.environ.pop("OTEL_SDK_DISABLED", None)
    try:
        provider = sdk.TracerProvider(sdk.sampling.ALWAYS_ON, resource, shutdown_on_exit=False)
    finally:
        if disabled is not None:
            os.environ["OTEL_SDK_DISABLED"] = disabled
    return provider.get_tracer("clearspan")


def _join_providers(processor: "_SpanCopier", sdk: Any) -> None:
    """Add our span processor to every TracerProvider, present and future."""
    joined: Any = sdk.SpanProcessor()  # The base class does nothing in the SDK's other calls.
    joined.on_start, joined.on_end = processor.on_start, processor.on_end
    joined.force_flush = lambda *_, **__: True
    initialize = sdk.TracerProvider.__init__

    @functools.wraps(initialize)
    def initialize_and_join(provider: Any, *args: Any, **kwargs: Any) -> None:
        initialize(provider, *args, **kwargs)
        provider.add_span_processor(joined)
        if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
            # The model's exporters must stay silent, but its spans still belong in the trace.
            provider.get_tracer = lambda *_, **__: _our_tracer()

    sdk.TracerProvider.__init__ = initialize_and_join
    if isinstance(existing := sdk.trace_api._TRACER_PROVIDER, sdk.TracerProvider):
        existing.add_span_processor(joined)


class _SpanCopier:
    """A span processor that sends each finished span to the gateway as an event."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        # A span may end in any context, so its calls are remembered from its start.
        self._calls: OrderedDict[int, tuple[int, ...]] = OrderedDict()

    def on_start(self, span: Any, parent_context: Any = None) -> None:
        if batch := active_batch():
            if len(self._calls) >= _MAX_OPEN_SPANS:  # The model is leaving spans open.
                self._calls.popitem(last=False)
            self._calls[span.context.span_id] = batch.ids

    def on_end(self, span: Any) -> None:
        calls = self._calls.pop(span.context.span_id, None)
        if not calls:
            return
        to_monotonic_ns = monotonic_ns() - time_ns()
        event = span_event(
            clip(str(span.name), _MAX_TEXT_CHARS),
            _plain_time(span.start_time + to_monotonic_ns),
            _plain_time(span.end_time + to_monotonic_ns),
            _plain_attributes(span.attributes or {}),
            error="" if span.status.is_ok else _error_type(span),
            id=f"{span.context.span_id:016x}",
            parent=f"{span.parent.span_id:016x}" if span.parent else "",
            shared=len(calls) > 1,
        )
        self._reporter.note(event, calls)


def _error_type(span: Any) -> str:
    types = [(event.attributes or {}).get("exception.type") for event in span.events]
    return clip(str(next(filter(None, reversed(types)), "error")), _MAX_TEXT_CHARS)


def _plain_time(at_ns: float) -> int:
    """Bound a time, since the model may give its own, and a frame holds only 64 bits."""
    return min(max(int(at_ns), 1), 2**62)


def _plain_attributes(attributes: Mapping[str, Any]) -> dict[str, Any]:
    names = [name for name in attributes if not name.startswith("clearspan.")][:_MAX_ATTRIBUTES]
    return {clip(str(name), _MAX_TEXT_CHARS): _plain(attributes[name]) for name in names}


def _plain(value: Any) -> Any:
    """Convert to the exact types that a frame holds. The SDK lets numpy's float64 through."""
    if isinstance(value, bool) or value is None:
        return value
    if isinstance(value, float):
        return float(value)
    if isinstance(value, int) and -(2**63) <= value < 2**63:
        return int(value)
    if isinstance(value, Sequence) and not isinstance(value, (str, bytes)):
        return [_plain(item) for item in value[:_MAX_ITEMS]]
    return clip(str(value), _MAX_TEXT_CHARS)
