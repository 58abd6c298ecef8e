"""Model repositories: reading, checking, loading and unloading."""
