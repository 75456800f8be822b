"""What a Bazel project with a WORKSPACE file loads. docs/cpp.md shows how.

Bazel defines rules_cc only after that file, so nothing here can load it.
"""

load("//tools/build:protoc.bzl", "user_messages")
load("//tools/build:system.bzl", "system_libraries")

# buildifier: disable=unnamed-macro
def towline_dependencies():
    """For WORKSPACE: defines `@system`, which has the system's gRPC, Protobuf, Abseil and glog."""
    system_libraries(name = "system", static = False)

def towline_proto_library(name, srcs, **kwargs):
    """A C++ library of your own messages, made with the Protobuf that Towline links.

    Args:
      name: The library.
      srcs: Its .proto files. They are imported and included by their paths in the workspace.
      **kwargs: `imports` and `deps` name the .proto files that they import, and their libraries.
        The rest is passed to cc_library.
    """
    user_messages(native.cc_library, name = name, srcs = srcs, **kwargs)
