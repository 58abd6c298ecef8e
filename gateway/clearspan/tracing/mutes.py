"""The warnings that people have accepted, through --mute or a model's config.

The recorder counts a muted warning and does nothing else with it, so its request stays healthy: it
is not flagged, logged, captured or exported for that reason. An error is never muted, because its
request has failed all the same.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping

from clearspan_engines.findings.catalogue.workers import FLAG_IGNORED
from clearspan_engines.findings.finding import Finding, near_match

from ..mute_rules import MuteRule


class Mutes:
    """The rules of the command line, and those in the config of each model."""

    def __init__(self, rules: Iterable[MuteRule] = ()) -> None:
        self._of_server = tuple(rules)
        self._of_model: dict[str, tuple[MuteRule, ...]] = {}

    def set_for_model(self, model: str, rules: Iterable[MuteRule]) -> None:
        """Replace the rules that came from a model's config."""
        self._of_model[model] = tuple(rules)

    def covers(self, finding: Finding) -> bool:
        if finding.severity == "error":
            return False
        of_model = self._of_model.get(str(finding.context.get("model", "")), ())
        return any(
            rule.code == finding.code and _has_subject(finding.context, rule)
            for rule in (*self._of_server, *of_model)
        )


def _has_subject(context: Mapping[str, object], rule: MuteRule) -> bool:
    return rule.model in ("", context.get("model")) and rule.tensor in ("", context.get("tensor"))


def unknown_model_warnings(rules: Iterable[MuteRule], models: Collection[str]) -> Iterator[Finding]:
    """Warn of each --mute whose model is in no repository, since it is probably misspelt."""
    for rule in rules:
        if rule.model and rule.model not in models:
            meant = near_match(rule.model, models)
            yield FLAG_IGNORED(
                f"--mute names the model `{rule.model}`, which is in no repository",
                f"did you mean `{meant}`?" if meant else "write CODE:MODEL, or CODE:*:TENSOR",
                setting="--mute",
            )


def as_muted(finding: Finding) -> Finding:
    """Return the form in which a muted finding is counted. No alert or dashboard shows `info`."""
    return finding.with_severity("info").with_context(muted=True)
