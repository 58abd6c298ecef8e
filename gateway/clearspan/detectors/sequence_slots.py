"""Warns while a sequence waits for a slot, and says which sequences hold the slots."""

from clearspan_engines.findings.catalogue.waste import SEQUENCE_SLOTS_FULL
from clearspan_engines.findings.finding import Finding, clip

from ..batching.sequences import SequenceBatcher, SlotHolder
from ..wording import counted, duration
from .base import ModelDetector, WatchedModel

# This is twice the default idle limit, so a wait that the default ends is not reported.
_MIN_WAIT_NS = 2 * 10**9
# A shorter pause is the usual gap between the requests of a sequence that is in use.
_MIN_IDLE_NS = 10**9
_MAX_NAMED_HOLDERS = 4
_MAX_ID_CHARS = 64


class SequenceSlots(ModelDetector):
    """Looks at the oldest sequence in the backlog."""

    @classmethod
    def applies_to(cls, model: WatchedModel) -> bool:
        return isinstance(model.scheduler, SequenceBatcher)

    def check(self, now_ns: int) -> Finding | None:
        batcher = self.model.scheduler
        assert isinstance(batcher, SequenceBatcher)
        backlog = batcher.backlog()
        if backlog is None or now_ns - backlog.oldest.arrived_ns < _MIN_WAIT_NS:
            return None
        holders = sorted(batcher.slot_holders(now_ns), key=lambda holder: -holder.idle_ns)
        idle_count = sum(holder.idle_ns >= _MIN_IDLE_NS for holder in holders)
        if idle_count:
            state = f"{idle_count} of them idle for up to {duration(holders[0].idle_ns)}"
        else:
            state = "all of them active"
        waited_ns = now_ns - backlog.oldest.arrived_ns
        return SEQUENCE_SLOTS_FULL(
            f"a new sequence has waited {duration(waited_ns)} for a slot of model "
            f"`{self.model.signature.model}`, because every slot is held by an open sequence "
            f"({len(holders)} in all, {state}): {_name_holders(holders)}",
            self._hint(has_idle_holders=idle_count > 0),
            setting=self._slot_setting(),
            slots=len(holders),
            idle_sequences=idle_count,
            waiting_sequences=backlog.size,
            waited_ms=waited_ns // 10**6,
            example_span_id=backlog.oldest.record.span_id,
        )

    def _slot_setting(self) -> str:
        is_oldest = self.model.config.sequence_batching.HasField("oldest")
        return "max_candidate_sequences" if is_oldest else "max_batch_size"

    def _hint(self, *, has_idle_holders: bool) -> str:
        settings, rows = self.model.config.sequence_batching, self.model.signature.max_batch_size
        slots = settings.oldest.max_candidate_sequences or max(1, rows)
        more_slots = (
            f"each instance has {counted(slots, 'slot')}, so raise `{self._slot_setting()}` or the "
            "`count` of `instance_group`"
        )
        if not (rows or settings.HasField("oldest")):
            # A `max_batch_size` would add a dimension to every tensor, and so break the clients.
            more_slots = (
                "with `max_batch_size: 0` each instance has one slot, so raise the `count` of "
                "`instance_group`, or use `oldest { max_candidate_sequences: N }`"
            )
        if not has_idle_holders:
            return more_slots
        return (
            "send `sequence_end` with each sequence's last request, or lower "
            f"`max_sequence_idle_microseconds` from {settings.max_sequence_idle_microseconds}; "
            f"if the pauses are normal, add slots: {more_slots}"
        )


def _name_holders(holders: list[SlotHolder]) -> str:
    ids = [holder.id for holder in holders[:_MAX_NAMED_HOLDERS]]
    named = [repr(clip(id, _MAX_ID_CHARS) if isinstance(id, str) else id) for id in ids]
    return "sequence_id " + ", ".join(named) + (" and others" if len(holders) > len(ids) else "")
