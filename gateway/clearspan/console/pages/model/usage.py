"""The tables of a model's clients, its batch sizes and its workers."""

from collections import defaultdict
from collections.abc import Sequence
from xml.etree.ElementTree import Element

from .... import wording
from ....render.html.components import (
    TableColumn,
    badge,
    card,
    empty,
    link,
    prose,
    share_with_meter,
    table,
)
from ....render.html.elements import Content, element
from ....storage.history.summaries import OTHER
from ....tracing.schema import Document
from ...parts import NOT_NAMED, failed_share
from ...visit import Visit

MAX_ROWS = 12
_MAX_WORKERS = 64
_WORKER_TONES = {"idle": "ok", "busy": "running", "stalled": "warning", "restarting": "error"}
_LATENCY_COLUMNS = (TableColumn("p50", "number"), TableColumn("p99", "number"))


def clients_card(visit: Visit, model: str, stats: Document) -> Element:
    groups = stats["groups"]
    if not any(group["key"] for group in groups):
        advice = "No client is named. Give the server `--client-header NAME`, or name its API keys."
        return card("Clients", empty(advice), id="clients")
    # An ensemble holds no instance of its own, so its clients are weighed by their requests' time.
    has_instances = any(group["busy_ns"] for group in groups)
    spent_ns = {
        g["key"]: g["busy_ns"] if has_instances else g["count"] * g["mean_ns"] for g in groups
    }
    count, total_ns = sum(group["count"] for group in groups), max(1, sum(spent_ns.values()))
    shown = sorted(groups, key=lambda group: -spent_ns[group["key"]])[:MAX_ROWS]
    columns = [
        TableColumn("Client"),
        TableColumn("Requests", "number"),
        TableColumn("Time", "tight"),
        TableColumn("Failed", "number"),
        *_LATENCY_COLUMNS,
    ]
    rows = (
        [
            client_link(visit, model, g["key"]),
            wording.percent(g["count"] / count),
            share_with_meter(spent_ns[g["key"]] / total_ns),
            failed_share(g),
            *_latencies(g),
        ]
        for g in shown
    )
    whose = "the instances' working time" if has_instances else "all the requests' time"
    note = f"Requests and Time are each client's shares, the latter of {whose}."
    return card(
        "Clients", table(columns, rows), rest_note(groups, shown, "client"), id="clients", note=note
    )


def client_link(visit: Visit, model: str, client: str) -> Content:
    """Name a client, with a link to its requests if they can be listed."""
    url = "" if client in ("", OTHER) else visit.url("/traces", model=model, client=client)
    return link(url, client or NOT_NAMED)


def batches_card(stats: Document) -> Element | None:
    groups = stats["groups"]
    # With several steps, a key is "MODEL: SIZE". Steps that never batch are left out.
    steps = {group["key"]: group["key"].rpartition(": ")[0] for group in groups}
    batching = {steps[key] for key in steps if key.rpartition(": ")[2] != "1"}
    groups = [group for group in groups if steps[group["key"]] in batching]
    if not groups and any("tokens" in group for group in stats["groups"]):
        return None  # A language model's engine makes its own batches, so its calls ran together.
    if not groups:
        return card("Batch sizes", empty("Every call ran alone."), id="batches")
    totals = {step: sum(g["count"] for g in groups if steps[g["key"]] == step) for step in batching}
    commonest = {g["key"] for g in sorted(groups, key=lambda group: -group["count"])[:MAX_ROWS]}
    shown = [group for group in groups if group["key"] in commonest]
    columns = [
        TableColumn("Requests in the batch"),
        TableColumn("Calls", "tight"),
        *_LATENCY_COLUMNS,
    ]
    rows = (
        [g["key"], share_with_meter(g["count"] / totals[steps[g["key"]]]), *_latencies(g)]
        for g in shown
    )
    return card("Batch sizes", table(columns, rows), rest_note(groups, shown, "size"), id="batches")


def workers_card(entry: Document | None, server: str, stats: Document) -> Element | None:
    """List the instances that served in the range, and this server's workers as they are now."""
    # In a fleet, a key also names its server.
    groups = {group["key"].removesuffix(f" on {server}"): group for group in stats["groups"]}
    # Each version of a model has a worker of the same name, and the history counts them together.
    workers: dict[str, list[Document]] = defaultdict(list)
    for worker in entry["workers"] if entry else ():
        workers[worker["instance"] or "(being replaced)"].append(worker)
    pairs = [*workers.items(), *((key, []) for key in groups if key not in workers)]
    if not pairs:
        return None
    now_columns = [TableColumn("Now", "tight"), TableColumn("Process", "tight")] if workers else []
    columns = [
        TableColumn("Instance"),
        *now_columns,
        TableColumn("Busy", "tight"),
        TableColumn("Calls", "number"),
        TableColumn("Failed", "number"),
        *_LATENCY_COLUMNS,
    ]
    rows = (
        [
            name,
            *(_worker_cells(of_name) if workers else ()),
            *_instance_cells(groups.get(name)),
        ]
        for name, of_name in pairs[:_MAX_WORKERS]
    )
    restarts = entry["restarts"] if entry else 0
    note = f"It has had {wording.counted(restarts, 'restart')} since it loaded." if restarts else ""
    return card(
        "Workers",
        table(columns, rows),
        rest_note(pairs, pairs[:_MAX_WORKERS], "instance"),
        id="workers",
        note=note,
    )


def _worker_cells(workers: Sequence[Document]) -> list[Content]:
    states = (badge(_WORKER_TONES.get(w["state"], "plain"), w["state"]) for w in workers)
    processes = (
        f"v{w['version']}" + (f" on {w['device']}, pid {w['pid']}" if w["pid"] else "")
        for w in workers
    )
    columns = (states, processes)
    return [
        element("div", *(element("div", part) for part in parts)) if workers else None
        for parts in columns
    ]


def _instance_cells(group: Document | None) -> list[Content]:
    if group is None:
        return [None, "0", None, None, None]
    busy = share_with_meter(group["busy"] or 0)
    return [busy, f"{group['count']:,}", failed_share(group), *_latencies(group)]


def _latencies(group: Document) -> list[Content]:
    return [wording.duration(group["p50_ns"]), wording.duration(group["p99_ns"])]


def rest_note(everything: Sequence[object], shown: Sequence[object], noun: str) -> Element | None:
    more = len(everything) - len(shown)
    text = f"And {wording.counted(more, f'more {noun}')}, which `clearspan stats` lists."
    return element("p.note", *prose(text)) if more else None
