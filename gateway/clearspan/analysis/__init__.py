"""Explains a trace: its critical path, its baseline, and where it departs from another.

documents.py and baseline.py turn stored records into the debug API's JSON documents. verdict.py and
divergence.py take only those documents, so the CLI gets the same answer from a server as from a
state folder. service/ explains a whole service from its history. Nothing here prints: that is for
render/.
"""
