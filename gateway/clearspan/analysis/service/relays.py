"""Keeps a request to a remote model from counting twice when both servers share a history."""

from collections.abc import Sequence

from ...storage.history.summaries import Summary


def split_relayed(summaries: Sequence[Summary]) -> tuple[list[Summary], list[Summary]]:
    """Return the summaries of clients' requests, and those of requests that these led to.

    A request from a gateway whose own summaries are not among these counts as a client's.
    """
    servers = {summary.series.server for summary in summaries} - {""}
    return (
        [summary for summary in summaries if summary.series.caller not in servers],
        [summary for summary in summaries if summary.series.caller in servers],
    )
