"""The lines of a terminal's page."""

import io

from rich.console import Console

from clearspan.render.terminal.page import TextPage


def test_an_ascii_terminal_can_show_a_token_time_in_microseconds():
    page = TextPage()
    page.labelled_facts("Tokens of chat", [("prefill", "42 µs each")])
    output = io.TextIOWrapper(io.BytesIO(), "ascii", "backslashreplace")

    Console(file=output, width=80, color_system=None).print(page)

    assert output.buffer.getvalue() == b"Tokens of chat\n  prefill  42 us each\n"
