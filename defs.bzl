"""What another Bazel workspace loads. docs/cpp.md shows how."""

load("//tools/build:rules.bzl", "proto_messages")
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
    proto_messages(name = name, srcs = srcs, **kwargs)
