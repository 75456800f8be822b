"""What scikit-learn's searches need, so that a later run makes the same calls."""

from __future__ import annotations

from towline.dropins.joblib_arguments import Item

_FIT = ("sklearn.model_selection._validation", "_fit_and_score")

# Above this verbosity, a fit prints its place among the candidates.
_QUIET_VERBOSITY = 9


def without_unused_arguments(item: Item) -> Item:
    """Leaves out those optional arguments of a search's fit that it would not use.

    From version 1.9 on, each fit gets the whole search and a context for callbacks, with a random
    id and the time in it. Its place among the candidates changes when the grid does.
    """
    function, args, kwargs = item
    if "candidate_progress" not in kwargs:
        return item
    if (getattr(function, "__module__", None), getattr(function, "__name__", None)) != _FIT:
        return item
    unused = set()
    if kwargs.get("verbose", 0) <= _QUIET_VERBOSITY:
        unused.add("candidate_progress")
    has_callbacks = getattr(kwargs.get("callback_ctx"), "_callbacks", True)
    if not (has_callbacks or any(hasattr(estimator, "_skl_callbacks") for estimator in args[:1])):
        unused |= {"callback_ctx", "caller"}
    return function, args, {name: value for name, value in kwargs.items() if name not in unused}
