"""Web pages: the parts that the console and `trace --html` both draw with.

A drawing is HTML or SVG with no script and no `style` attribute, so it works in a lone file and
under a strict content security policy. Geometry goes in SVG attributes, which take percentages.
"""
