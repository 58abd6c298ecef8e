"""The readings of the history that statistics, the heat map and the diagnosis share."""

from clearspan_engines.findings.catalogue.requests import UNKNOWN_MODEL
from clearspan_engines.findings.finding import Fault, clip, near_match

from ...storage.history.source import HistorySource
from ...storage.history.summaries import Summary
from ...tracing.schema import Document
from .changes import change_documents
from .relays import split_relayed
from .window import Window

_MAX_CHANGES = 200


def direct_summaries(history: HistorySource, model: str, window: Window) -> list[Summary]:
    """Return the summaries of clients' own requests to a model, and not of those a gateway relayed.

    Raises Fault for an unknown model.
    """
    summaries = split_relayed(history.summaries(model, *window))[0]
    if not summaries:
        check_model(history, model)
    return summaries


def check_model(history: HistorySource, model: str) -> None:
    """Raise Fault if no server ever loaded this model, or a typo would look like no traffic."""
    known = {change.model for change in history.changes()} - {""}
    if known and model not in known and not history.gaps:
        near = near_match(model, known)
        hint = f"did you mean `{near}`?" if near else "`clearspan stats` lists those in use"
        raise Fault(UNKNOWN_MODEL(f"the history has no model `{clip(model, 200)}`", hint))


def changes_in(
    history: HistorySource, window: Window, models: set[str] | None, private: bool
) -> list[Document]:
    """List the latest changes in a window, of these models or of all."""
    # The earlier ones are read too, since a load is described by how it differs from the last.
    changes = history.changes(until_ns=window.until_ns)
    wanted = [c for c in changes if models is None or c.model in models or not c.model]
    documents = change_documents(wanted, private=private)
    return [each for each in documents if each["time_ns"] >= window.since_ns][-_MAX_CHANGES:]
