"""Estimates when a model that is loading or restarting is worth another request."""

import math

from clearspan_engines.findings.finding import Finding

# A finding has the estimate under this key of its context, which HTTP sends as `Retry-After`.
RETRY_AFTER_KEY = "retry_after_s"
# OpenAI's clients do not wait out a much longer delay.
MAX_RETRY_AFTER_SECS = 60


def load_remaining_secs(elapsed_secs: float, last_load_secs: float) -> float:
    """Estimate the rest of a load. Give 0 for `last_load_secs` if it has never loaded."""
    if elapsed_secs < last_load_secs:
        return last_load_secs - elapsed_secs
    # Nothing is known of its end, so clients back off as the load goes on.
    return (elapsed_secs - last_load_secs) / 2


def with_retry_after(finding: Finding, secs: float) -> Finding:
    """Return a copy of a finding that asks its client to wait about so long."""
    whole_secs = math.ceil(min(max(secs, 1), MAX_RETRY_AFTER_SECS))
    return finding.with_context(**{RETRY_AFTER_KEY: whole_secs})
