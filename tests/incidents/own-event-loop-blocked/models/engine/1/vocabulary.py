import functools
import time


@functools.cache
def fetch():
    time.sleep(5)
