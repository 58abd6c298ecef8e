"""One pass over the whole product, on a few shared servers. It needs no system program.

CI also runs it at the lowest declared version of each dependency, and on conda-forge's Python, so
each dependency should be used by some test here.
"""
