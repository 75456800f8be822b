"""Runs handlers for a coordinator. docs/python-workers.md is the manual."""
