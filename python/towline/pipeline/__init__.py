"""Modules that loop from input queues, through a step, to output queues. See docs/python.md."""

from towline.pipeline.join import Front, JoinAny, JoinByTimestamp, JoinPolicy, JoinZip
from towline.pipeline.module import Module
from towline.pipeline.options import ModuleOptions
from towline.pipeline.pipeline import Pipeline
from towline.pipeline.stats import ModuleStats, format_profile
from towline.pipeline.step import END, Inputs, NoOutput

__all__ = [
    "END",
    "Front",
    "Inputs",
    "JoinAny",
    "JoinByTimestamp",
    "JoinPolicy",
    "JoinZip",
    "Module",
    "ModuleOptions",
    "ModuleStats",
    "NoOutput",
    "Pipeline",
    "format_profile",
]
