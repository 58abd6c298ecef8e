"""Words and a table for the stages of a critical path."""

from ... import wording
from ...analysis import critical_path as stages
from ...tracing.schema import Document
from .page import TextPage, cell

_PHRASES = {
    stages.RECEIVE: "receiving the request",
    stages.BATCHING: "waiting for a batch of `{model}` to fill",
    stages.BUSY: "waiting for a free instance of `{model}`",
    stages.EXECUTE: "executing `{model}`",
    stages.TRANSFER: "moving tensors to and from `{model}`",
    stages.SLOW_READER: "waiting for the reader of `{model}`'s stream",
    stages.REPLY: "sending the reply",
    stages.GATEWAY: "work in the gateway",
    stages.REMOTE: "the call to the server that runs `{model}`",
    stages.CACHE: "looking in the response cache of `{model}`",
    stages.RESTART: "waiting while an instance of `{model}` restarted",
    stages.SEQUENCE_SLOT: "waiting for a sequence slot of `{model}`",
    stages.SEQUENCE_ORDER: "waiting for an earlier request of its sequence in `{model}`",
    stages.BACKPRESSURE: "backpressure, which held `{model}` back until responses were read",
    stages.RESPONSE_ORDER: "waiting for earlier requests to `{model}`, to answer in order",
}
RESTART_ADVICE = (
    "`clearspan findings` says why its worker was lost; a quick load shortens a restart"
)
_ADVICE = {
    stages.RECEIVE: "look at the client's link, and send large tensors as binary data, not JSON",
    stages.BATCHING: "lower `max_queue_delay_microseconds` in the config of `{model}`",
    stages.TRANSFER: "if its tensors are small, the gateway or the machine was short of CPU",
    stages.SLOW_READER: "the model was ahead: look at the client, or at the step that reads it",
    stages.REPLY: "look at the client's link, and ask for large outputs as binary data",
    stages.GATEWAY: "the gateway was short of CPU: look at its load, or add a replica",
    stages.REMOTE: "the time went on that server or on the network, so look there",
    stages.CACHE: "look at the cache's server if it has one, and at the size of the inputs",
    stages.SEQUENCE_SLOT: (
        "end sequences promptly, or give `{model}` more slots: `max_batch_size`, or "
        "`max_candidate_sequences` under `oldest`"
    ),
    stages.SEQUENCE_ORDER: "a sequence runs one request at a time, so send the next when one ends",
    stages.BACKPRESSURE: "a client is not reading its responses: look at it, and not at the model",
    stages.RESPONSE_ORDER: "turn off `preserve_ordering` for `{model}` unless callers need it",
}
_MODEL_COLUMNS = 22
_STAGE_COLUMNS = 16
_TIME_COLUMNS = 9
_BAR_COLUMNS = 16
_MIN_SHARE = 0.02


def stage_phrase(part: Document) -> str:
    return _PHRASES.get(part["stage"], "`{stage}` in `{model}`").format(**part)


def stage_advice(part: Document) -> str:
    return _ADVICE.get(part["stage"], "").format(**part)


def stage_label(stage: str) -> str:
    return stage.replace("_", " ") if stage in _PHRASES else stage


def add_critical_path(page: TextPage, verdict: Document) -> None:
    """Add a table of where the time went. The smallest stages are summed in one row."""
    path = verdict["critical_path"]
    total_ns = sum(part["ns"] for part in path)
    shown = [part for part in path if part["ns"] >= _MIN_SHARE * total_ns]
    names = [part["model"] or "(request)" for part in shown]
    name_columns = min(_MODEL_COLUMNS, max(map(len, [*names, "CRITICAL PATH"])))

    def add_row(name: str, stage: str, took: str, usual: str, style: str, ns: int = 0) -> None:
        page.row(
            "  ",
            cell((name, style), name_columns),
            "  ",
            cell((stage, style), _STAGE_COLUMNS),
            cell((took, style), _TIME_COLUMNS, right=True),
            cell((usual if verdict["usual"] else "", "dim"), _TIME_COLUMNS, right=True),
            "  ",
            ("█" * round(_BAR_COLUMNS * ns / total_ns), "yellow" if style == "bold" else "blue"),
        )

    add_row("CRITICAL PATH", "", "TOOK", "USUAL", "dim")
    for name, part in zip(names, shown, strict=True):
        usual = "-" if part["usual_ns"] is None else wording.duration(part["usual_ns"])
        style = "bold" if part == verdict["bottleneck"] else ""
        took = wording.duration(part["ns"])
        add_row(name, stage_label(part["stage"]), took, usual, style, part["ns"])
    if rest_ns := total_ns - sum(part["ns"] for part in shown):
        add_row("all else", "", wording.duration(rest_ns), "", "dim", rest_ns)
    if verdict["usual"]:
        page.faint(f"Usual is the median of {_describe_peers(verdict)}.", lead="  ")


def _describe_peers(verdict: Document) -> str:
    usual, change = verdict["usual"], verdict["change"]
    text = f"{wording.counted(usual['requests'], 'request')} to {verdict['model']}"
    if usual["like_size"]:
        text += " of like size"
    if change:
        text += f", from before the {'deploy' if change['kind'] == 'deploy' else 'slowdown'}"
    return text + (", as sampled in the history" if usual["source"] == "history" else "")
