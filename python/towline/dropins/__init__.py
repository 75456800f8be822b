"""The interfaces of `multiprocessing.Pool` and of a joblib backend, on top of an Executor."""
