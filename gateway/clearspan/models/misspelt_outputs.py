"""Connects an output that an ensemble's step left out with the one that it sent in its place."""

from msgspec.structs import replace

from clearspan_engines.findings.catalogue.tensors import OUTPUT_MISSING, OUTPUT_UNDECLARED
from clearspan_engines.findings.finding import Finding

from ..tracing.records import Record


def with_misspelling(finding: Finding, record: Record) -> Finding:
    """Give `output_missing` the advice and the line of a warning that it was misnamed, if any.

    Its own advice is to send the output every time, which the author believes the model does.
    """
    if finding.code != OUTPUT_MISSING.name:
        return finding
    wanted = OUTPUT_UNDECLARED.name, finding.context.get("model"), finding.context.get("tensor")
    for warning in record.findings or ():
        context = warning.context
        if (warning.code, context.get("model"), context.get("near_match")) == wanted:
            hint = f"it sent `{context['tensor']}`, which its config lacks; {warning.hint}"
            return replace(with_place_of(finding, warning), hint=hint)
    return finding


def with_place_of(finding: Finding, warning: Finding) -> Finding:
    """Point a finding at the version and the line of code that an earlier warning blames."""
    place = {key: warning.context[key] for key in ("version", "where") if key in warning.context}
    return replace(finding.with_context(**place), source=warning.source)
