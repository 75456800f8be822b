"""C++ and protobuf rules with the project's settings."""

_WARNINGS = [
    "-Wall",
    "-Wextra",
    "-Wno-missing-field-initializers",  # Options are set by designated initialisers.
]

# glog brings libunwind, whose archive is not position-independent, and which also defines the C++
# unwinder's entry points. Naming libgcc's first keeps exceptions on the one that libstdc++ expects.
_RUNTIME = ["-no-pie", "-static-libgcc", "-Wl,--undefined=_Unwind_Resume,-l:libgcc_eh.a"]

# Position-independent code would otherwise never inline a function that is not static.
_INLINING = ["-fno-semantic-interposition"]

# A test's own files take longer to optimise than to run. The libraries under test are optimised.
_UNOPTIMISED = ["-O0", "-U_FORTIFY_SOURCE"]

def towline_library(name, copts = [], **kwargs):
    native.cc_library(name = name, copts = _WARNINGS + _INLINING + copts, **kwargs)

def towline_binary(name, copts = [], linkopts = [], **kwargs):
    native.cc_binary(
        name = name,
        copts = _WARNINGS + copts,
        linkopts = _RUNTIME + linkopts,
        # Batches are allocated and freed in bulk, which glibc's malloc is slow at.
        malloc = select({
            "//conditions:default": "@system//:jemalloc",
            "//tools/build:sanitized": "@bazel_tools//tools/cpp:malloc",
        }),
        **kwargs
    )

def towline_test(name, deps = [], copts = [], **kwargs):
    native.cc_test(
        name = name,
        copts = _WARNINGS + _UNOPTIMISED + copts,
        linkopts = _RUNTIME,
        deps = deps + ["//tests/support:main"],
        **kwargs
    )

def _generate(name, srcs, imports, root, suffix, flags, tools):
    stems = [src[:-len(".proto")] for src in srcs]
    outs = [stem + suffix + end for stem in stems for end in [".h", ".cc"]]
    native.genrule(
        name = name + "_generated",
        srcs = srcs + imports,
        outs = outs,
        cmd = " ".join(
            ["$(location @system//:protoc) -I" + root, "-Iproto" if imports else "", flags] +
            ["$(location %s)" % src for src in srcs],
        ),
        tools = ["@system//:protoc"] + tools,
    )
    return {"hdrs": outs[0::2], "srcs": outs[1::2]}

def proto_messages(name, srcs, imports = [], root = ".", deps = [], **kwargs):
    """A C++ library of the messages in `srcs`. It does not link gRPC.

    Args:
      name: The library.
      srcs: Its .proto files.
      imports: The .proto files that they import.
      root: The folder that import paths start from.
      deps: The libraries of the imported messages.
      **kwargs: Passed to cc_library.
    """
    files = _generate(name, srcs, imports, root, ".pb", "--cpp_out=$(GENDIR)/" + root, [])
    native.cc_library(
        name = name,
        copts = _INLINING,
        deps = deps + ["@system//:protobuf"],
        **dict(files, **kwargs)
    )

def proto_stubs(name, srcs, imports = [], root = ".", deps = [], **kwargs):
    """A C++ library of the stock gRPC stubs for the services in `srcs`.

    Args:
      name: The library.
      srcs: Its .proto files.
      imports: The .proto files that they import.
      root: The folder that import paths start from.
      deps: The libraries of the messages.
      **kwargs: Passed to cc_library.
    """
    plugin = "@system//:grpc_cpp_plugin"
    flags = "--grpc_out=$(GENDIR)/%s --plugin=protoc-gen-grpc=$(location %s)" % (root, plugin)
    files = _generate(name, srcs, imports, root, ".grpc.pb", flags, [plugin])
    native.cc_library(name = name, deps = deps + ["@system//:grpc"], **dict(files, **kwargs))
