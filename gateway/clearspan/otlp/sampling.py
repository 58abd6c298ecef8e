"""Decides which healthy requests are exported."""

from ..tracing.records import Record


class RatioSampler:
    """Samples a share of trace IDs as the SDK does, so that all services in a trace agree."""

    def __init__(self, share: float, *, follows_parent: bool) -> None:
        # Hex digits of equal length compare as their numbers do, and "g" is above them all.
        self._bound = "g" if share >= 1 else f"{round(share * 2**64):016x}"
        self._follows_parent = follows_parent

    def wants(self, record: Record) -> bool:
        if record.parent_id and self._follows_parent:
            return record.sampled
        return record.trace_id[16:] < self._bound


class SamplingRules:
    """Applies Triton's trace settings where their level is not OFF, and `default` elsewhere."""

    def __init__(self) -> None:
        self.default = RatioSampler(1, follows_parent=True)
        # Both tables are keyed by model name, and "" covers the models that have no entry.
        self.rules: dict[str, RatioSampler | None] = {"": None}
        self.remaining: dict[str, int] = {"": -1}  # This is `trace_count`, or -1 for no limit.

    def wants(self, record: Record) -> bool:
        rule = self.rules.get(record.model, self.rules[""])
        if rule is None:
            return self.default.wants(record)
        return rule.wants(record) and self.remaining[self._count_key(record)] != 0

    def spend(self, record: Record) -> None:
        """Count an exported request against the `trace_count` that applies to its model."""
        key = self._count_key(record)
        if self.remaining[key] > 0 and self.rules.get(record.model, self.rules[""]):
            self.remaining[key] -= 1

    def _count_key(self, record: Record) -> str:
        return record.model if record.model in self.remaining else ""
