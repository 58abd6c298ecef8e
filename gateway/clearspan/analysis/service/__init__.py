"""Explains a service: how it is doing (`stats.py`), and what is wrong with it (`diagnosis.py`).

Both read the history. Statistics add up its exact tallies. A diagnosis turns its samples into a
table for each model (`traffic.py`), and shows those to the finders in `causes/`. The finders share
three tools: `shifts.py` says whether one group of calls is slower than another, `sizes.py` allows
for the size of their inputs, and `change_points.py` says when a series of calls changed.
"""
