"""Makes models that can serve out of a ModelSource: one module for each kind of model."""
