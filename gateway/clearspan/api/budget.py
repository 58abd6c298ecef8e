"""The bytes that open requests may hold: of each model, and of all together.

A request is refused when *the others* have used the budget up. So one that is larger than the
budget can still be served, and what is held stays below the budget plus one request.
"""

from collections.abc import Container

from msgspec import Struct

from clearspan_engines.contract.catalogue.requests import OVERLOADED
from clearspan_engines.contract.findings import Fault
from clearspan_engines.contract.structs import plain_writes

from ..settings import Settings

REQUEST_OVERHEAD_BYTES = 4 << 10  # its record and objects, which bounds the number of tiny ones
# Each model may hold this much even when the others have used up the whole server's budget.
RESERVED_BYTES = 1 << 20


class Budget:
    def __init__(self, settings: Settings, models: Container[str]) -> None:
        self._limit = settings.max_inflight_bytes
        self._model_limit = settings.max_model_inflight_bytes
        self.least_limit = min(self._limit, self._model_limit)  # below it, nothing is refused
        self._models = models
        self.total = 0
        self.by_model: dict[str, int] = {}  # "" is for bytes whose model is not known

    def _refusal(self, model: str, flag: str, limit: int) -> Fault:
        known = model if model in self._models else ""
        whose = f"to model `{model[:200]}`" if flag != "--max-inflight-bytes" else "to all models"
        return Fault(
            OVERLOADED(
                f"the open requests {whose} already hold {limit} bytes, the value of {flag}",
                f"try again shortly; add instances or replicas, or raise {flag}",
                model=known,
                setting=flag,
                limit=limit,
            )
        )

    def check(self, model: str, held: int, wanted: int) -> None:
        """Raises Fault if a request that holds so many bytes may not grow to so many."""
        others = self.by_model.get(model, 0) - held
        if others >= self._model_limit and model:
            raise self._refusal(model, "--max-model-inflight-bytes", self._model_limit)
        if self.total - held >= self._limit and (
            others + wanted > RESERVED_BYTES or model not in self._models
        ):
            raise self._refusal(model, "--max-inflight-bytes", self._limit)


@plain_writes
class Claim(Struct, eq=False, gc=False):
    """One request's part of the budget."""

    budget: Budget
    model: str
    size: int = 0

    def grow(self, model: str, size: int) -> None:
        """Hold at least `size` bytes, now for this model. Raises Fault."""
        size += REQUEST_OVERHEAD_BYTES
        if model != self.model:
            size = max(size, self.size)
            self.release()
            self.model = model
        if (more := size - self.size) > 0:
            budget = self.budget
            if budget.total >= budget.least_limit:
                budget.check(model, self.size, size)
            self.size = size
            budget.total += more
            budget.by_model[model] = budget.by_model.get(model, 0) + more

    def keep(self, size: int) -> None:
        """Add bytes that exist already, such as an answer that has not been read."""
        budget = self.budget
        self.size += size
        budget.total += size
        budget.by_model[self.model] = budget.by_model.get(self.model, 0) + size

    def release(self) -> None:
        if self.size:
            budget = self.budget
            budget.total -= self.size
            if left := budget.by_model.pop(self.model) - self.size:
                budget.by_model[self.model] = left
            self.size = 0
