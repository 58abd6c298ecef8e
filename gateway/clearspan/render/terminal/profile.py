"""Says which line of a model a slow step spent its time on."""

from collections.abc import Iterator

from ...tracing.schema import Document


def profile_notes(profile: Document | None) -> Iterator[str]:
    yield from ()
