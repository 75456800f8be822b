"""Limits, waiting, signals and processes. Nothing here talks to a coordinator."""
