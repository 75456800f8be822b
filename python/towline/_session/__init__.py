"""One client's calls to a coordinator: it submits tasks and follows their results."""
