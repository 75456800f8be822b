"""Bazel calls these for every workspace. Towline has no Java, so they set up nothing."""

def rules_java_dependencies():
    pass

def rules_java_toolchains():
    pass
