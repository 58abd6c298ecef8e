"""Compares a candidate with the present models, on captured requests: `clearspan verify`.

`verification.py` runs the whole. `targets.py` reads what the user named, `folders.py` decides which
files each side serves, `private_side.py` serves them, and `sides.py` reaches a running server.
`judging.py` tells a difference from noise, `steps.py` finds where it begins, and `traits.py` what
its requests share.
"""
