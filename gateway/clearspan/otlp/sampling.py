"""Which healthy requests are exported."""

from ..tracing.records import Record


class RatioSampler:
    """Decides as the SDK's samplers do, so that all the services in a trace agree."""

    def __init__(self, share: float, *, follows_parent: bool) -> None:
        # Hex digits of equal length compare as their numbers do, and "g" is above them all.
        self._bound = "g" if share >= 1 else f"{round(share * 2**64):016x}"
        self._follows_parent = follows_parent

    def wants(self, record: Record) -> bool:
        if record.parent_id and self._follows_parent:
            return record.sampled
        return record.trace_id[16:] < self._bound


class SamplingRules:
    """Triton's trace settings decide where their level is not OFF, and `default` elsewhere."""

    def __init__(self) -> None:
        self.default = RatioSampler(1, follows_parent=True)
        # Both are by model, and "" is for the models that have no entry.
        self.rules: dict[str, RatioSampler | None] = {"": None}
        self.remaining: dict[str, int] = {"": -1}  # trace_count; -1 is no limit

    def wants(self, record: Record) -> bool:
        rule = self.rules.get(record.model, self.rules[""])
        if rule is None:
            return self.default.wants(record)
        return rule.wants(record) and self.remaining[self._payer(record)] != 0

    def spend(self, record: Record) -> None:
        payer = self._payer(record)
        if self.remaining[payer] > 0 and self.rules.get(record.model, self.rules[""]):
            self.remaining[payer] -= 1

    def _payer(self, record: Record) -> str:
        return record.model if record.model in self.remaining else ""
