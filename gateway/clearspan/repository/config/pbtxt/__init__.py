"""A reader of protobuf text.

protobuf's own parser stops at the first fault and forgets where each field was. This one keeps
the lines, so that later findings can point at them, and goes on after a fault where it can.
"""
