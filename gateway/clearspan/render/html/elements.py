"""Builds a page as a tree, so that no text is ever pasted into markup."""

from xml.etree.ElementTree import Element

from ...text import printable


def element(tag: str, *content: Element | str | None, **attributes: object) -> Element:
    """Make an element. `tag` may carry classes, as in "div.row.error".

    In an attribute's name, _ stands for -. Content that is None is skipped.
    """
    name, *classes = tag.split(".")
    made = Element(name, {key.replace("_", "-"): str(v) for key, v in attributes.items()})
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
    block = element("pre")
    block.text = "\n".join(printable(line.expandtabs(4)) for line in text.rstrip().split("\n"))
    return block
