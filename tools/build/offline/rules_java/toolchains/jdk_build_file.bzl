"""Loaded by Bazel 7 for every workspace. Towline needs no JDK."""

JDK_BUILD_TEMPLATE = ""
