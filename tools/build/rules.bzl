"""C++ and protobuf rules with the project's settings."""

load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library", "cc_test")
load("@system//:settings.bzl", "COMPILE_FLAGS", "STATIC")
load(":protoc.bzl", "EXTERNAL_ROOT", "generate")

_WARNINGS = [
    "-Wall",
    "-Wextra",
    "-Wno-missing-field-initializers",  # Options are set by designated initialisers.
] + ([] if STATIC else [
    "-Wno-deprecated-declarations",  # Debian 12 lacks what newer libraries want in their place.
])

# glog brings libunwind, whose archive is not position-independent, and which also defines the C++
# unwinder's entry points. Naming libgcc's first keeps exceptions on the one that libstdc++ expects.
_STATIC_RUNTIME = ["-no-pie", "-static-libgcc", "-Wl,--undefined=_Unwind_Resume,-l:libgcc_eh.a"]

# Shared libraries bring a libstdc++, which must come before the archive that .bazelrc names.
_RUNTIME = _STATIC_RUNTIME if STATIC else ["-lstdc++"]

# Position-independent code would otherwise never inline a function that is not static.
_INLINING = ["-fno-semantic-interposition"]

# A test's own files take longer to optimise than to run. The libraries under test are optimised.
_UNOPTIMISED = ["-O0", "-U_FORTIFY_SOURCE"]

def _unless(setting, values, otherwise = []):
    return select({
        "//conditions:default": values,
        "//tools/build:" + setting: otherwise,
    })

def _compile(prelude, copts, deps):
    """Returns the attributes that compile with `copts` on top of a precompiled header."""
    if EXTERNAL_ROOT:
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
    cc_library(name = name + ".files", textual_hdrs = files)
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
    header = name + ".h"
    command = "cat {srcs} > {header} && $(CC) -x c++-header {header} {flags} ".format(
        srcs = " ".join(["$(location %s)" % src for src in srcs]),
        header = "$(location %s)" % header,
        flags = " ".join(flags + COMPILE_FLAGS),
    )
    level = "-O2 -D_FORTIFY_SOURCE=1" if optimised else "-O0"
    native.genrule(
        name = name + "_generated",
        srcs = srcs + ["@system//:headers"],
        outs = [header, header + ".gch"],
        cmd = command + _unless("unoptimised", level, "-O0"),
        tags = ["manual"],
        toolchains = ["@bazel_tools//tools/cpp:current_cc_toolchain"],
    )
    cc_library(
        name = name,
        includes = ["."],
        tags = ["manual"],
        textual_hdrs = [header, header + ".gch"],
        deps = ["@system//:common"],
    )

def towline_library(name, copts = [], deps = [], **kwargs):
    kwargs.update(_compile("towline_prelude", _WARNINGS + _INLINING + copts, deps))
    cc_library(name = name, **_join(name, kwargs))

def towline_test_library(name, copts = [], deps = [], **kwargs):
    kwargs.update(_compile("towline_test_prelude", _WARNINGS + _UNOPTIMISED + copts, deps))
    cc_library(name = name, testonly = True, **_join(name, kwargs))

def towline_binary(name, copts = [], deps = [], linkopts = [], **kwargs):
    kwargs.update(_compile("towline_prelude", _WARNINGS + copts, deps))
    cc_binary(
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
    cc_test(name = name, linkopts = _RUNTIME, **_join(name, kwargs))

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
    kwargs.update(generate(name, srcs, imports, root))
    kwargs.update(_compile("towline_prelude", _INLINING, deps + ["@system//:protobuf"]))
    cc_library(name = name, **kwargs)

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
    kwargs.update(generate(name, srcs, imports, root, stubs = True))
    cc_library(
        name = name,
        copts = ["-std=c++20"] if EXTERNAL_ROOT else _UNOPTIMISED,  # Here only tests use them.
        deps = deps + ["@system//:grpc"],
        **kwargs
    )
