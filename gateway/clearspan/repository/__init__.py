"""Model repositories: reading, checking, loading and unloading.

`reader.read_model` turns a model's folder into a ModelSource: config/ parses its config, and
checks/ finds its faults. None of that runs the model's code, so `clearspan check` can do it for a
whole repository (survey.py).

In a server, manager.py decides when to load, and load_runner.py does it. loading/ makes running
models from a ModelSource, and publisher.py puts them in the registry, where requests find them.
Under --reload, reloader.py tells the manager which models' files were saved.
"""
