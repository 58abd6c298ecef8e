"""Types that exist for the sake of models' authors, whose checkers read this package."""

from typing import Any, TypeAlias

# As in typeshed, `Tensor | MaybeNone` may be None, but a checker does not demand a test for that.
# The config tells a model which lookups succeed, and a checker cannot read it.
MaybeNone: TypeAlias = Any
