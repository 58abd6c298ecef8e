"""Says why an ensemble skipped a step. A skip is an entry of the attribute `clearspan.skipped`."""

from ..tracing.schema import Document


def skip_reason(skip: Document) -> str:
    tensor = skip["tensor"]
    if skip["reason"] == "unset":
        return f"it needs {tensor}, which a skipped step left unset"
    found = "true" if skip["condition"].startswith("!") else "false"
    return f"it runs only if {skip['condition']}, and {tensor} was {found}"


def skip_line(skip: Document) -> str:
    times = f", {skip['count']:,} times" if skip["count"] > 1 else ""
    return f"{skip['model']}{times}: {skip_reason(skip)}"
