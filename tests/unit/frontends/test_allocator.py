"""A process that has tuned its allocator takes no new pages for each round of large bodies."""

import os
import subprocess
import sys

ROUNDS = """
import resource
from clearspan.frontends.allocator import keep_freed_memory

def count_faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    bodies = [b"x" * (3 << 20) for _ in range(8)]
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

keep_freed_memory()
first, _, third = count_faults(), count_faults(), count_faults()
print(third / first)
"""


def share_of_faults_repeated(**variables):
    command = [sys.executable, "-c", ROUNDS]
    return float(subprocess.check_output(command, env=os.environ | variables))


def test_freed_memory_is_reused():
    assert share_of_faults_repeated() < 0.1


def test_an_operators_own_setting_is_kept():
    assert share_of_faults_repeated(MALLOC_MMAP_THRESHOLD_="131072") > 0.5
