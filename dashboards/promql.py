"""Builds the dashboards' PromQL, so that every panel counts things the same way.

**A remote model counts once.** A gateway and its node both export it. If the dashboard's variables
select both, a request counts where its client sent it, and a call or a finding counts where the
model ran. If they select only one of the two, that one's series are shown in full.

**A gateway's own trouble shows.** A node knows nothing of the calls that never reached it. So for
failures and availability, `by_side` keeps the gateway's series too, and gives it a `side` label.

**A first event counts.** `rate` and `increase` see no growth in a counter that first appears at 1.
With `from_zero`, a series that appeared during the window counts with its whole value.
"""

from typing import NamedTuple

SERVERS = 'job=~"$job", instance=~"$instance"'
MODEL = f'{SERVERS}, model=~"$model"'
STARTED = f"clearspan_process_start_time_seconds{{{SERVERS}}}"  # Each live server has one series.

_REQUEST_METRICS = ("clearspan_requests_", "clearspan_request_duration_")
_CALL_METRICS = (
    "clearspan_step_",
    "clearspan_queue_",
    "clearspan_execute_",
    "clearspan_batch_",
    "clearspan_time_to_first_",
    "clearspan_response_gap_",
    "clearspan_open_streams",
    "nv_inference_",
)
_REMOTES = f'clearspan_model_info{{{MODEL}, kind="remote"}}'


class Window(NamedTuple):
    """A span of time that Grafana fills in, as a PromQL duration and as a number of seconds."""

    duration: str
    secs: str


RECENT = Window("$__rate_interval", "($__rate_interval_ms / 1000)")
WHOLE_RANGE = Window("$__range", "$__range_s")


def rate(
    metric: str,
    by: str = "model",
    where: str = MODEL,
    *,
    window: Window = RECENT,
    from_zero: bool = False,
    by_side: bool = False,
) -> str:
    series = f"{metric}{{{where}}}"
    rates = f"rate({series}[{window.duration}])"
    if from_zero:
        rates = f"({_new_series(series, window)} / {window.secs} or {rates})"
    if by_side:
        return _sum(f"{by}, side", _with_side(rates, window))
    return _sum(by, rates + _without_copies(metric, window))


def count_in_range(metric: str, where: str = MODEL) -> str:
    """Count the events in the dashboard's time range. Prometheus extrapolates, so it is rounded."""
    per_second = rate(metric, "", where, window=WHOLE_RANGE, from_zero=True)
    return f"round({per_second} * {WHOLE_RANGE.secs})"


def total(metric: str, by: str = "model", where: str = MODEL) -> str:
    return _sum(by, f"{metric}{{{where}}}{_without_copies(metric, None)}")


def servers_up() -> str:
    """Count the servers that can serve each model, with a remote model's gateways apart."""
    return _sum("model, side", _with_side(f"clearspan_model_up{{{MODEL}}}", None))


def mean(metric: str, by: str = "model", where: str = MODEL, *, window: Window = RECENT) -> str:
    parts = (rate(f"{metric}_{part}", by, where, window=window) for part in ("sum", "count"))
    return " / ".join(parts)


def quantile(
    share: float,
    metric: str,
    by: str = "model",
    where: str = MODEL,
    *,
    window: Window = RECENT,
    from_zero: bool = False,
) -> str:
    labels = f"{by}, le" if by else "le"
    buckets = rate(f"{metric}_bucket", labels, where, window=window, from_zero=from_zero)
    return f"histogram_quantile({share}, {buckets})"


def deploys() -> str:
    """Give the time, in milliseconds, at which a model's code and config began to serve.

    Only the earliest load among the servers counts, so a new replica is not a deploy.
    """
    loaded = f"clearspan_model_loaded_timestamp_seconds{{{MODEL}}}"
    # The window must outlast a query step, and also the wait for a new pod's first scrape.
    return f"1000 * (min by (model, version, digest) ({loaded}) > time() - {RECENT.secs} - 300)"


def _sum(by: str, expression: str) -> str:
    return f"sum by ({by}) ({expression})" if by else f"sum({expression})"


def _new_series(series: str, window: Window) -> str:
    """Select the series that began during the window, each with its value.

    A series that appears because Prometheus begins or resumes scraping is not new. So a new one
    must be missing from some scrape of its server, and the server's start counts as such a scrape.
    """
    during = f"[{window.duration}]"
    has_started = f"(max_over_time({STARTED}{during}) > bool time() - {window.secs})"
    scrapes = f"(count_over_time({STARTED}{during}) + {has_started})"
    return (
        f"(max_over_time({series}{during})"
        f" and count_over_time({series}{during}) < on (job, instance) group_left () {scrapes}"
        f" unless {series} offset {window.duration} unless resets({series}{during}) > 0)"
    )


def _seen(series: str, window: Window | None) -> str:
    return f"last_over_time({series}[{window.duration}])" if window else series


def _with_side(vector: str, window: Window | None) -> str:
    """Add the label `side` to the series that a gateway exports for its remote models."""
    matching = f"on (job, instance, model) {_seen(_REMOTES, window)}"
    remote = f'label_replace({vector} and {matching}, "side", "via gateway", "", "")'
    return f"{remote} or ({vector} unless {matching})"


def _without_copies(metric: str, window: Window | None) -> str:
    """Return the clause that drops what another selected server counts too, if there can be any."""
    remotes = _seen(_REMOTES, window)
    if metric.startswith(_REQUEST_METRICS):
        targets = _copy_label(f"group by (target) ({remotes})", "target", "model")
        return f" unless on (model, relayed) {_as_relayed(targets)}"
    hosts = _seen(f'clearspan_model_info{{{MODEL}, kind!="remote"}}', window)
    if metric.startswith("nv_"):  # A node may be a Triton, which exports only these.
        served = _seen(f"nv_inference_count{{{MODEL}}}", window)
        hosts = f"group by (model) ({served} unless on (job, instance, model) {remotes})"
        hosts = _copy_label(hosts, "model", "target")
    proxies = f"({remotes} and on (target) {hosts})"
    if metric.startswith(_CALL_METRICS):
        return f" unless on (job, instance, model) {proxies}"
    if metric.startswith("clearspan_findings_"):
        return f" unless on (job, instance, model, relayed) {_as_relayed(proxies)}"
    return ""


def _copy_label(vector: str, source: str, destination: str) -> str:
    return f'label_replace({vector}, "{destination}", "$1", "{source}", "(.*)")'


def _as_relayed(vector: str) -> str:
    return f'label_replace({vector}, "relayed", "true", "", "")'
