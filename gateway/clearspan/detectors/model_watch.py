"""Runs one model's `ModelDetector`s, and reports what they find."""

from collections.abc import Iterable, Sequence

from ..calls import Call
from ..tracing.recorder import Recorder
from .base import InputFacts, ModelDetector, WatchedModel
from .throttle import REPEAT_NS


class ModelWatch:
    """Shows batches and ticks to the detectors. One that raises is reported, and runs no more."""

    def __init__(self, recorder: Recorder) -> None:
        # The model tests this list before it calls `observe`, so a batch costs little without them.
        self.observers: list[ModelDetector] = []
        self._recorder = recorder
        self._next_check_ns: dict[ModelDetector, int] = {}

    def start(self, model: WatchedModel, kinds: Iterable[type[ModelDetector]]) -> None:
        """Make a detector of each kind that applies to the model."""
        for kind in kinds:
            try:
                if kind.applies_to(model):
                    self._next_check_ns[kind(model)] = 0
            except Exception as error:  # A bug in a detector must not fail a load.
                self._recorder.report_bug(error)
        self._list_observers()

    def observe(self, calls: Sequence[Call], left_out: InputFacts | None) -> None:
        """Show the detectors a batch that has been executed."""
        for detector in self.observers:
            try:
                detector.observe(calls, left_out)
            except Exception as error:
                self._remove(detector, error)
            if not detector.wants_batches:
                self._list_observers()

    def tick(self, now_ns: int) -> None:
        """Ask each detector for a finding, unless it gave one in the last minute."""
        for detector, due_ns in list(self._next_check_ns.items()):
            try:
                if now_ns >= due_ns and (finding := detector.check(now_ns)):
                    self._next_check_ns[detector] = now_ns + REPEAT_NS
                    signature = detector.model.signature
                    named = finding.with_context(model=signature.model, version=signature.version)
                    self._recorder.report_alone(named)
            except Exception as error:
                self._remove(detector, error)
        self._list_observers()

    def _remove(self, detector: ModelDetector, error: Exception) -> None:
        del self._next_check_ns[detector]
        self._list_observers()
        self._recorder.report_bug(error)

    def _list_observers(self) -> None:
        self.observers = [detector for detector in self._next_check_ns if detector.wants_batches]
