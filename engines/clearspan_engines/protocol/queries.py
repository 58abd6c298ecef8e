"""What one side can ask of the other, apart from inference. Each travels in an `Ask` frame."""

from typing import Literal

from msgspec import Struct

MetricType = Literal["counter", "gauge", "histogram"]
MetricAction = Literal["increment", "set", "observe"]


class _Query(Struct, array_like=True, tag=True):
    pass


class CheckReadiness(_Query):
    """Runs the model's `is_ready`. The answer is a bool."""


class LocateCalls(_Query):
    """The answer maps the id of each open call to the model's line that it is on."""


class LocateExecution(_Query):
    """The answer is the model's line that the running batch is on."""


class CountFutures(_Query):
    """The answer is the number of live futures of each kind."""


class CollectMetrics(_Query):
    """The answer is a list of `EngineFamily`. If it is empty, it will always be."""


class EngineSeries(Struct, array_like=True):
    """The samples that share a set of labels: one, or all those of a histogram."""

    labels: dict[str, str]
    # Each has the ending of its name, such as `_bucket`, then its `le` or "", and then its value.
    samples: list[tuple[str, str, float]]


class EngineFamily(Struct, array_like=True):
    """A metric family that an engine's library counts inside the worker."""

    name: str  # A counter's ends in `_total`.
    kind: MetricType
    description: str
    series: list[EngineSeries]


class GetTraceparent(_Query):
    """The answer is a `traceparent` that names this call's `execute` span."""

    call: int


class LoadModel(_Query):
    """Loads a model, as the repository API does."""

    model: str
    config: str
    files: dict[str, bytes]


class UnloadModel(_Query):
    """Unloads a model, as the repository API does."""

    model: str
    dependents: bool


class IsModelReady(_Query):
    """The answer says whether another model is ready."""

    model: str
    version: str


class DeclareMetricFamily(_Query):
    """Creates a custom metric, or joins one that another instance has created."""

    name: str
    description: str
    kind: MetricType


class DeclareMetricSeries(_Query):
    """The answer is the id of the family's series that has these labels."""

    name: str
    labels: dict[str, str]
    buckets: list[float] | None


class ChangeMetric(_Query):
    """Updates a series."""

    series: int
    action: MetricAction
    value: float


class ReadMetric(_Query):
    """The answer is the value of a series."""

    series: int


QueryToWorker = CheckReadiness | LocateCalls | LocateExecution | CountFutures | CollectMetrics
MetricQuery = DeclareMetricFamily | DeclareMetricSeries | ChangeMetric | ReadMetric
RepositoryQuery = LoadModel | UnloadModel | IsModelReady
QueryToGateway = GetTraceparent | RepositoryQuery | MetricQuery
