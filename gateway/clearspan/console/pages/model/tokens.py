"""The section for a language model: its token use and token times, in all and for each client."""

from collections.abc import Sequence
from xml.etree.ElementTree import Element

from .... import wording
from ....render.html.components import TableColumn, card, figures, share_with_meter, table
from ....render.html.elements import Content
from ....render.token_wording import PERCENTILES, cached_share, token_time
from ....tracing.schema import Document
from ...visit import Visit
from .usage import MAX_ROWS, client_link, rest_note

_TIMES = {"first_token": "First token", "per_token": "Each token"}


def tokens_card(visit: Visit, model: str, totals: Document, clients: Document) -> Element | None:
    """Make the section from the model's statistics by `model` and by `client`."""
    tokens = next((group["tokens"] for group in totals["groups"] if "tokens" in group), None)
    if tokens is None:
        return None
    headline: dict[str, Content] = {
        "Input": f"{tokens['input']:,}",
        "Cached": cached_share(tokens),
        "Output": f"{tokens['output']:,}",
        "Output a second": wording.rate(tokens["output_rate"]),
        **_times(tokens),
    }
    groups = [group for group in clients["groups"] if "tokens" in group]
    groups.sort(key=lambda group: -_used(group["tokens"]))
    shown = groups[:MAX_ROWS]
    has_names = any(group["key"] for group in groups)
    note = (
        "Cached is the share of the input that the prefix cache supplied. "
        "The time to the first token includes the wait in the queue."
    )
    return card(
        "Tokens",
        figures(headline),
        _client_table(visit, model, shown, tokens) if has_names else None,
        rest_note(groups, shown, "client"),
        id="tokens",
        note=note,
    )


def _client_table(visit: Visit, model: str, groups: Sequence[Document], total: Document) -> Element:
    numbers = ("Input", "Cached", "Output", *_times(total))
    columns = [
        TableColumn("Client"),
        TableColumn("Share of tokens", "tight"),
        *(TableColumn(title, "number") for title in numbers),
    ]
    rows = (
        [
            client_link(visit, model, group["key"]),
            share_with_meter(_used(group["tokens"]) / max(1, _used(total))),
            f"{group['tokens']['input']:,}",
            cached_share(group["tokens"]),
            f"{group['tokens']['output']:,}",
            *_times(group["tokens"]).values(),
        ]
        for group in groups
    )
    return table(columns, rows)


def _times(tokens: Document) -> dict[str, str]:
    return {
        f"{title} p{percentile}": token_time(tokens[name], percentile)
        for name, title in _TIMES.items()
        for percentile in PERCENTILES
    }


def _used(tokens: Document) -> int:
    return int(tokens["input"] + tokens["output"])
