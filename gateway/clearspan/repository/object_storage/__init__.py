"""Model repositories in S3, Google Cloud Storage and Azure Storage.

A model is downloaded when it is about to load, into a folder of the cache that never changes
afterwards. From there on it is read like any local model.

- `buckets.py` has all of a server's remote repositories, and is what the rest of the gateway uses.
- `bucket.py` is one of them. It knows its models' names, and fetches a model.
- `download.py` fills a copy of a model, and `cache.py` keeps, shares and prunes the copies.
- `contents.py` turns a listing into files, and refuses keys that cannot be files.
- `client.py` makes the requests, with obstore, which is imported only when one is made.
  `failures.py` words its errors.
- `urls.py` and `credentials.py` read Triton's URLs and credentials.
"""
