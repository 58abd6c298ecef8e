"""`clearspan tune`: finds faster settings for a pipeline, by replaying its captured traffic.

`tuner.py` runs the command's stages. `pipeline.py` finds the models and says which of their
`knobs.py` may change. `search.py` tries the changes that `moves.py` derives from a measurement, and
`confirmation.py` decides whether the winner's gain is real. Those three do no I/O: they see only
the `Rig` interface. `server_rig.py` implements it on a private server, under the load of `load.py`.
"""
