"""Finds the calls of an Executor with a `group` among those of its earlier runs."""

from towline.executor.resume.naming import Calls as Calls
from towline.executor.resume.resumption import Resumption as Resumption
