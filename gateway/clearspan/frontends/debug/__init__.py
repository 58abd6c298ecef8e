"""The read-only debug API, which the CLI and the console are clients of.

`routes.py` serves traces and findings, `history.py` statistics and diagnoses, and `captures.py`
what `replay` needs. `running.py` describes the requests in progress, and `inventory.py` the models.
`access.py` guards them all. With Redis, `fleet.py` asks the other servers, and `fleet_documents.py`
joins their answers.
"""
