"""Faults of model repositories in S3, Google Cloud Storage and Azure Storage."""

from ..finding import Code

REPOSITORY_UNAVAILABLE = Code(
    "repository_unavailable",
    "error",
    "UNAVAILABLE",
    "A repository in object storage cannot be listed, or a model cannot be downloaded.",
    "The store is down, it refuses the credentials, or the URL is wrong. Loaded models go on "
    "serving, and none is unloaded. This is a warning when no load failed because of it. Polling "
    "goes on, and catches up once the store answers.",
)
MODEL_CACHE_UNUSABLE = Code(
    "model_cache_unusable",
    "error",
    "UNAVAILABLE",
    "A model from object storage cannot be written to this machine's cache.",
    "The disk is full, or the folder of `--model-cache-dir` is read-only. An update needs room for "
    "its changed files beside the old ones, which go on serving.",
)
