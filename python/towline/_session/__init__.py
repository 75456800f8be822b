"""The core under the Client and the Executor: it submits tasks, and follows their results.

The session's lock and stream are private to this folder. docs/python.md has an outline.
"""
