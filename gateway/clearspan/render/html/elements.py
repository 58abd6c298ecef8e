"""Builds a page as a tree, so that no text is ever pasted into markup."""

from collections.abc import Iterable
from html import escape
from xml.etree.ElementTree import Element

from ...text import printable

Content = Element | str | None
_VOID_TAGS = frozenset(("br", "col", "hr", "img", "input", "link", "meta", "wbr"))


def element(tag: str, *content: Content, **attributes: object) -> Element:
    """Make an element. `tag` may carry classes, as in "div.row.error".

    In an attribute's name, _ stands for -. Content that is None is skipped, and so is an attribute
    that is None or False.
    """
    name, *classes = tag.split(".")
    made = Element(name)
    for key, value in attributes.items():
        if value is not None and value is not False:
            text = "" if value is True else printable(str(value))
            made.set(key.replace("_", "-"), text)
    if names := " ".join(filter(None, classes)):
        made.set("class", names)
    for item in content:
        if isinstance(item, Element):
            made.append(item)
        elif item and len(made):
            made[-1].tail = (made[-1].tail or "") + printable(item)
        elif item:
            made.text = (made.text or "") + printable(item)
    return made


def preformatted(text: str) -> Element:
    # A block that scrolls must take the focus, or a keyboard could not scroll it.
    block = element("pre", tabindex=0)
    block.text = "\n".join(printable(line.expandtabs(4)) for line in text.rstrip().split("\n"))
    return block


def html_document(title: str, head: Iterable[Content], body: Iterable[Content]) -> str:
    """Write out a whole page."""
    page = element(
        "html",
        element(
            "head",
            element("meta", charset="utf-8"),
            element("meta", name="viewport", content="width=device-width, initial-scale=1"),
            element("title", f"{title} · clearspan"),
            *head,
        ),
        element("body", *body),
        lang="en",
    )
    return f"<!doctype html>\n{_markup(page)}\n"


def _markup(node: Element) -> str:
    # ElementTree's own writer leaves < bare in an attribute, where a lax parser would see a tag.
    attributes = "".join([f' {name}="{escape(value)}"' for name, value in node.items()])
    if node.tag in _VOID_TAGS:
        return f"<{node.tag}{attributes}>"
    text = (node.text or "") if node.tag == "style" else escape(node.text or "", quote=False)
    children = [_markup(child) + escape(child.tail or "", quote=False) for child in node]
    return f"<{node.tag}{attributes}>{text}{''.join(children)}</{node.tag}>"
