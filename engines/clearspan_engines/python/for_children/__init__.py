"""This folder is on a model's `sys.path`, which the processes that it spawns inherit."""
