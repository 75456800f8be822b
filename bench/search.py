#!/usr/bin/python3
"""Measures a scikit-learn grid search on one backend of joblib, and prints one JSON object.

It is a support vector classifier on 1,000 of scikit-learn's digits, with 20 candidates and 5 folds,
on two processes. "loky" is joblib's default backend. The scores must be the same each time.

    first_search_s  the program's first search, which starts the processes
    search_s        the same search again
"""

import sys
import time
from importlib import import_module

import joblib
from isolation import measure_one
from sklearn.datasets import load_digits
from sklearn.model_selection import GridSearchCV
from sklearn.svm import SVC
from systems import SLOTS

GRID = {"C": [0.3, 1, 3, 10, 30], "gamma": [1e-4, 2e-4, 5e-4, 1e-3]}
SAMPLES = 1000
LEAST_SAMPLES = 100


def measure(name: str, size: float) -> dict[str, float | str]:
    images, labels = load_digits(return_X_y=True)
    count = max(LEAST_SAMPLES, round(SAMPLES * size))
    figures: dict[str, float | str] = {"joblib_version": joblib.__version__}
    scores = []
    for key in "first_search_s", "search_s":
        start = time.perf_counter()
        if name == "towline":
            import_module("towline.joblib")
        with joblib.parallel_backend(name, SLOTS):
            search = GridSearchCV(SVC(), GRID, refit=False).fit(images[:count], labels[:count])
        figures[key] = time.perf_counter() - start
        scores.append(list(search.cv_results_["mean_test_score"]))
    if scores[0] != scores[1] or max(scores[0]) < 0.9:
        sys.exit("the scores are wrong")
    return figures


if __name__ == "__main__":
    measure_one(__doc__, ["towline", "loky"], measure)
