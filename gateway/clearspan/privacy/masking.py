"""Masks the values in text that a model or a library wrote.

No pattern can tell a value from prose: `f"no account for {name}"` quotes nothing. So everything is
masked except what is known not to be a value: the stock phrases of common errors, the names of
exceptions, and the frames of a traceback. An unfamiliar message is masked whole.
"""

import builtins
import os
import re
from collections.abc import Iterator

MASK = "<redacted>"

_BUILTIN_EXCEPTIONS = [name for name in vars(builtins) if name.endswith(("Error", "Exception"))]
_SHAPE = r"\([\d, ]*\)"
_STOCK_PHRASES = (
    # These are Python's.
    r"could not convert string to float",
    r"invalid literal for int\(\) with base \d+",
    r"(?:float |integer )?division (?:or modulo )?by zero",
    r"(?:list|tuple|string) index out of range",
    r"'\w+' object (?:has no attribute|is not (?:subscriptable|iterable|callable))",
    r"unsupported operand type\(s\)",
    r"(?:too many|not enough) values to unpack",
    r"codec can't (?:de|en)code",
    r"maximum recursion depth exceeded",
    r"No module named '[\w.]+'",
    r"No such file or directory|Permission denied|No space left on device|Too many open files",
    r"Connection (?:refused|reset by peer)",
    r"Fatal Python error: (?:Segmentation fault|Aborted|Bus error|Illegal instruction)",
    # These are NumPy's.
    r"is out of bounds for (?:axis|dimension) \d+ with size \d+",
    r"cannot reshape array of size \d+",
    rf"operands could not be broadcast together with shapes {_SHAPE} {_SHAPE}",
    # These are ONNX Runtime's and PyTorch's.
    r"Non-zero status code returned while running \w+ node",
    r"indices element out of data bounds",
    r"Got invalid dimensions for input",
    r"index out of range in self",
    r"mat1 and mat2 shapes cannot be multiplied \(\d+x\d+ and \d+x\d+\)",
    r"CUDA out of memory|device-side assert triggered",
    # These are ours, around an exception that another one wraps.
    r"model `[^`\s]+` (?:raised|answered with an error|failed to load)",
    r"(?:while it was being imported|while completing its config|in `initialize`), it raised",
    rf"(?:caused by )?(?:{'|'.join(_BUILTIN_EXCEPTIONS)})",
)
_KNOWN = re.compile(rf"(?<!\w)({'|'.join(_STOCK_PHRASES)})(?!\w)")
_PUNCTUATION = " :,.()"
# The search runs on the event loop, and a model may print 64 KiB at a time.
_MAX_SEARCHED_CHARS = 2000

# An exception group draws a margin to the left of its members.
_MARGIN = re.compile(r"(?: +[|+] )?")
_FRAME = re.compile(r'  File "(?P<file>[^"]+)", line \d+(?P<comma>,?) in [\w<>.]+')
_CARETS = re.compile(r" +[~^]+")
_EXCEPTION_NAME = re.compile(r"[A-Za-z_][\w.<>]*(?=: |$)")
_HEADING = re.compile(
    r"|(?:Exception Group )?Traceback \(most recent call last\):"
    r"|The above exception was the direct cause of the following exception:"
    r"|During handling of the above exception, another exception occurred:"
    r"|(?:Current thread|Thread) 0x[0-9a-f]+ \(most recent call first\):"
    r"|  \[Previous line repeated \d+ more times?\]"
)


def mask_text(text: str) -> str:
    """Replace all of the text with masks, except for the phrases in _STOCK_PHRASES."""
    pieces = _KNOWN.split(text[:_MAX_SEARCHED_CHARS])
    pieces[-1] += text[_MAX_SEARCHED_CHARS:]
    last = len(pieces) - 1
    for index in range(0, len(pieces), 2):
        pieces[index] = _mask_stretch(pieces[index], is_first=not index, is_last=index == last)
    masked = "".join(pieces)
    return masked + ")" * (masked.count("(") - masked.count(")"))


def mask_exception(summary: str, name: str) -> str:
    """Mask `NAME: text`, where `name` is known to be the exception's class."""
    if name and (summary == name or summary.startswith(f"{name}: ")):
        return name + mask_text(summary.removeprefix(name))
    return mask_text(summary)


def mask_output(text: str) -> str:
    """Mask a traceback, or output that may hold some. Frames and their lines of code are kept."""
    if '  File "' not in text:
        return mask_text(text)
    kept: list[str] = []
    for line in _masked_lines(text):
        if line != MASK or kept[-1:] != [MASK]:
            kept.append(line)
    return "\n".join(kept)


def _mask_stretch(text: str, *, is_first: bool, is_last: bool) -> str:
    """Return a mask, with the punctuation that joins it to the phrases on either side."""
    if not text.strip(_PUNCTUATION) and len(text) <= len(": "):
        return text
    before = ": " if text.startswith(": ") else "" if is_first else " "
    after = "" if is_last else " (" if text.endswith(" (") else " "
    return before + MASK + after


def _is_real(frame: re.Match[str]) -> bool:
    """Whether the frame's file exists here, unlike those of a traceback that a client sent."""
    return os.path.isfile(frame["file"])  # noqa: PTH113 - Path.is_file raises on a long name


def _masked_lines(text: str) -> Iterator[str]:
    # Python prints a heading, then frames with their code, and then the exception. faulthandler's
    # frames have no comma and no code.
    after_frame = code_follows = False
    for whole in text.split("\n"):
        line = _MARGIN.sub("", whole, count=1)
        frame = match if (match := _FRAME.fullmatch(line)) and _is_real(match) else None
        is_code = code_follows and line.startswith("    ")
        if frame or is_code or _CARETS.fullmatch(line) or _HEADING.fullmatch(line):
            after_frame |= bool(frame and frame["comma"])
            yield whole
        else:
            name = _EXCEPTION_NAME.match(line) if after_frame else None
            after_frame = False
            yield whole.removesuffix(line) + mask_exception(line, name[0] if name else "")
        code_follows = bool(frame and frame["comma"])
