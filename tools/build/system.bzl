"""The libraries and code generators that the system provides, as the repository `@system`.

Towline's own programs link the static archives, so that they need only libc at run time. Other
workspaces link the shared libraries, which also suit their tests and plug-ins. So does every build
that names a folder of other libraries, such as a conda environment, in $TOWLINE_DEPS_PREFIX.
"""

# Target name: the pkg-config packages behind it.
LIBRARIES = {
    "absl": [
        "absl_btree",
        "absl_cleanup",
        "absl_flat_hash_map",
        "absl_flat_hash_set",
        "absl_random_random",
        "absl_statusor",
        "absl_str_format",
        "absl_synchronization",
        "absl_time",
    ],
    "crypto": ["libcrypto", "libssl"],
    "event": ["libevent_openssl", "libssl"],
    "glog": ["libglog"],
    "grpc": ["grpc++", "protobuf"],
    "gtest": ["gmock"],
    "jemalloc": ["jemalloc"],
    "protobuf": ["protobuf"],
    "sqlite": ["sqlite3"],
    "xxhash": ["libxxhash"],
}

_PROGRAMS = ["grpc_cpp_plugin", "protoc"]

# Parts of libc, which stay dynamic.
_LIBC = ["-ldl", "-lm", "-lpthread", "-lrt"]

_PREFIX = "TOWLINE_DEPS_PREFIX"

_REMEDY = "`make deps`, in a checkout of Towline, installs what the build needs. See docs/cpp.md."

# All libraries compile with the same flags, as a precompiled header needs it.
_BUILD = """
load("@rules_cc//cc:defs.bzl", "cc_library")

package(default_visibility = ["//visibility:public"])

exports_files({programs})

filegroup(name = "headers", srcs = glob(["include/**"], allow_empty = True))

cc_library(
    name = "common",
    defines = {defines},
    includes = {includes},
    linkopts = ["-pthread", "-lm"],
    textual_hdrs = [":headers"],
)

[cc_library(name = name, linkopts = flags, deps = [":common"]) for name, flags in {links}.items()]
"""

def _find_program(ctx, name):
    prefix = ctx.os.environ.get(_PREFIX)
    path = ctx.path("%s/bin/%s" % (prefix, name)) if prefix else ctx.which(name)
    if not path or not path.exists:
        fail("%s is not installed. %s" % (path or name, _REMEDY))
    return path

def _flags(ctx, packages, static):
    result = ctx.execute([ctx.path(ctx.attr._script), "static" if static else "shared"] + packages)
    if result.return_code != 0:
        fail("%s\n%s" % (result.stderr, _REMEDY))
    return result.stdout.splitlines()

def _values(option, flags):
    """Returns what follows `option` in those of `flags` that begin with it, each once."""
    return {flag[len(option):]: True for flag in flags if flag.startswith(option)}.keys()

def _link_flags(flags, static):
    flags = [flag for flag in flags if flag[:2] not in ["-D", "-I"]]
    if not static:
        return flags

    # Archives refer to each other in circles, hence the group. As one flag, Bazel can neither split
    # nor reorder it.
    group = ["--start-group"] + [flag for flag in flags if flag not in _LIBC] + ["--end-group"]
    return [",".join(["-Wl", "--push-state", "-Bstatic"] + group + ["--pop-state"])]

def _system_libraries_impl(ctx):
    static = ctx.attr.static and not ctx.os.environ.get(_PREFIX)
    for program in _PROGRAMS:
        ctx.symlink(_find_program(ctx, program), program)
    flags = {name: _flags(ctx, packages, static) for name, packages in LIBRARIES.items()}
    all_flags = [flag for some in flags.values() for flag in some]
    defines = _values("-D", all_flags)

    # Bazel refuses headers that are neither the compiler's nor in a repository.
    includes = []
    for folder in _values("-I", all_flags):
        includes.append("include/%d" % len(includes))
        ctx.symlink(folder, includes[-1])

    ctx.file("BUILD.bazel", _BUILD.format(
        programs = _PROGRAMS,
        defines = defines,
        includes = includes,
        links = {name: _link_flags(some, static) for name, some in flags.items()},
    ))
    compile_flags = ["-D" + define for define in defines]
    compile_flags += ["-isystem external/%s/%s" % (ctx.name, folder) for folder in includes]
    ctx.file("settings.bzl", "COMPILE_FLAGS = %r\nSTATIC = %r\n" % (compile_flags, static))

system_libraries = repository_rule(
    implementation = _system_libraries_impl,
    attrs = {
        "static": attr.bool(default = True),
        "_script": attr.label(default = Label("//tools/build:library_flags.sh")),
    },
    environ = [_PREFIX, "PKG_CONFIG_PATH"],
    local = True,
)
