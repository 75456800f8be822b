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

# Where Towline's files are, if it is a dependency of another workspace. Otherwise it is empty.
_EXTERNAL_ROOT = Label("//:WORKSPACE").workspace_root

def _unless(setting, values, otherwise = []):
    return select({
        "//conditions:default": values,
        "//tools/build:" + setting: otherwise,
    })

def _compile(prelude, copts, deps):
    """Returns the attributes that compile with `copts` on top of a precompiled header."""
    if _EXTERNAL_ROOT:
        # .bazelrc does not apply, and a precompiled header would not suit that workspace's flags.
        return {"copts": ["-std=c++20"] + copts, "deps": deps}
    return {
        "copts": copts + _unless("sanitized", ["-include", prelude + ".h"]),
        "deps": deps + _unless("sanitized", ["//tools/build:" + prelude]),
    }

def _join(name, attributes):
    """Returns `attributes`, changed so that the .cc files compile as one unit.

    Most of a file's time goes into the templates that its neighbours instantiate too. The price is
    that two files of one target must not define the same name, even in an unnamed namespace.
    """
    srcs = attributes.get("srcs", [])
    files = sorted([src for src in srcs if src.endswith(".cc") and ":" not in src])
    if len(files) < 2:
        return attributes
    unit = name + ".unit.cc"
    paths = [native.package_name() + "/" + file for file in files]
    native.genrule(
        name = unit + "_generated",
        outs = [unit],
        cmd = "printf '#include \"%%s\"\\n' %s > $@" % " ".join(paths),
    )
    native.cc_library(name = name + ".files", textual_hdrs = files)
    return dict(
        attributes,
        srcs = [src for src in srcs if src not in files] + _unless("separate", [unit], files),
        deps = attributes["deps"] + _unless("separate", [name + ".files"]),
    )

def precompiled_header(name, srcs, optimised):
    """Precompiles system headers, which otherwise take half of the build's time.

    GCC falls back on the text wherever its flags differ from these, as in a debug build.

    Args:
      name: The library. Its header is NAME.h.
      srcs: Headers that include nothing of this project. NAME.h is their concatenation.
      optimised: Whether it is for libraries and binaries, or else for tests.
    """
    flags = ["-std=c++20", "-fPIC", "-fstack-protector", "-DNDEBUG", "-U_FORTIFY_SOURCE"]
    flags += ["-O2", "-D_FORTIFY_SOURCE=1"] if optimised else _UNOPTIMISED
    header = name + ".h"
    native.genrule(
        name = name + "_generated",
        srcs = srcs,
        outs = [header, header + ".gch"],
        cmd = "cat $(SRCS) > $(location {0}) && $(CC) {1} -x c++-header $(location {0})".format(
            header,
            " ".join(flags),
        ),
        tags = ["manual"],
        toolchains = ["@bazel_tools//tools/cpp:current_cc_toolchain"],
    )
    native.cc_library(
        name = name,
        includes = ["."],
        tags = ["manual"],
        textual_hdrs = [header, header + ".gch"],
    )

def towline_library(name, copts = [], deps = [], **kwargs):
    kwargs.update(_compile("towline_prelude", _WARNINGS + _INLINING + copts, deps))
    native.cc_library(name = name, **_join(name, kwargs))

def towline_test_library(name, copts = [], deps = [], **kwargs):
    kwargs.update(_compile("towline_test_prelude", _WARNINGS + _UNOPTIMISED + copts, deps))
    native.cc_library(name = name, testonly = True, **_join(name, kwargs))

def towline_binary(name, copts = [], deps = [], linkopts = [], **kwargs):
    kwargs.update(_compile("towline_prelude", _WARNINGS + copts, deps))
    native.cc_binary(
        name = name,
        linkopts = _RUNTIME + linkopts,
        # Batches are allocated and freed in bulk, which glibc's malloc is slow at.
        malloc = select({
            "//conditions:default": "@system//:jemalloc",
            "//tools/build:sanitized": "@bazel_tools//tools/cpp:malloc",
        }),
        **_join(name, kwargs)
    )

def towline_test(name, deps = [], copts = [], **kwargs):
    deps = deps + ["//tests/support:main"]
    kwargs.update(_compile("towline_test_prelude", _WARNINGS + _UNOPTIMISED + copts, deps))
    native.cc_test(name = name, linkopts = _RUNTIME, **_join(name, kwargs))

def _from_execroot(folder):
    """Returns the path that an action needs for a folder of the calling package's repository."""
    repository = native.repository_name().lstrip("@")
    return "external/%s/%s" % (repository, folder) if repository else folder

def _generate(name, srcs, imports, root, suffix, flags, tools):
    specification = _EXTERNAL_ROOT + "/proto" if _EXTERNAL_ROOT else "proto"
    stems = [src[:-len(".proto")] for src in srcs]
    outs = [stem + suffix + end for stem in stems for end in [".h", ".cc"]]
    native.genrule(
        name = name + "_generated",
        srcs = srcs + imports,
        outs = outs,
        cmd = " ".join(
            ["$(location @system//:protoc) -I" + root] +
            ["-I" + specification if imports else "", flags] +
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
    root = _from_execroot(root)
    files = _generate(name, srcs, imports, root, ".pb", "--cpp_out=$(GENDIR)/" + root, [])
    kwargs.update(_compile("towline_prelude", _INLINING, deps + ["@system//:protobuf"]))
    native.cc_library(name = name, **dict(files, **kwargs))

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
    root = _from_execroot(root)
    plugin = "@system//:grpc_cpp_plugin"
    flags = "--grpc_out=$(GENDIR)/%s --plugin=protoc-gen-grpc=$(location %s)" % (root, plugin)
    files = _generate(name, srcs, imports, root, ".grpc.pb", flags, [plugin])
    native.cc_library(
        name = name,
        copts = ["-std=c++20"] if _EXTERNAL_ROOT else _UNOPTIMISED,  # Here only tests use them.
        deps = deps + ["@system//:grpc"],
        **dict(files, **kwargs)
    )
