"""Called by Bazel 7 for every workspace. Towline needs no JDK."""

def local_java_repository(**_kwargs):
    pass
