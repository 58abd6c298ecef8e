"""The read-only debug API, which the CLI is a client of.

`routes.py` serves traces and findings, `running.py` describes the requests in progress, and
`captures.py` serves what `replay` needs. `access.py` guards them all. With Redis,
`fleet.py` asks the other servers, and `fleet_documents.py` joins their answers.
"""
