"""Says why an ensemble skipped a step. A skip is an entry of the attribute `clearspan.skipped`."""

from ..tracing.schema import Document


def skip_reason(skip: Document) -> str:
    if skip["reason"] == "unset":
        return f"{skip['tensor']} was unset"
    return f"{skip['tensor']} was {'true' if skip['condition'].startswith('!') else 'false'}"


def skip_line(skip: Document) -> str:
    times = f", {skip['count']:,} times" if skip["count"] > 1 else ""
    if skip["reason"] == "unset":
        return f"{skip['model']}{times}: it needs {skip['tensor']}, which a skipped step left unset"
    return f"{skip['model']}{times}: it runs only if {skip['condition']}, and {skip_reason(skip)}"
