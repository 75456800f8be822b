"""Importing this gives joblib the backend "towline". docs/drop-ins.md is the manual."""

import joblib

from towline.dropins.joblib_backend import TowlineBackend as TowlineBackend

joblib.register_parallel_backend("towline", TowlineBackend)
