"""What a Bazel module loads. docs/cpp.md shows how."""

load("@rules_cc//cc:defs.bzl", "cc_library")
load("//tools/build:protoc.bzl", "user_messages")
load("//tools/build:system.bzl", "system_libraries")

def _libraries_impl(_ctx):
    system_libraries(name = "system", static = False)

libraries = module_extension(
    doc = "Defines `@system`, which has the system's gRPC, Protobuf, Abseil and glog.",
    implementation = _libraries_impl,
)

def towline_proto_library(name, srcs, **kwargs):
    """As in defs.bzl, but with the cc_library of rules_cc, which is the only one in Bazel 9."""
    user_messages(cc_library, name = name, srcs = srcs, **kwargs)
