"""KServe v2 over HTTP.

`exchanges.py` serves inference, with the bodies of `infer_format.py` and `generate_format.py`.
`routes.py` serves everything else, with those of `management_format.py`. `content_coding.py`
handles compression.
"""
