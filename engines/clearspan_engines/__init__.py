"""The code that runs in worker processes. It needs only numpy and msgspec, and Python 3.10.

Each layer imports only those after it: the engines, sdk, worker, checks, protocol and findings. The
gateway shares the last three, and nothing here imports the gateway.
"""
