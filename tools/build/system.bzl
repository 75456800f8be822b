"""The libraries and code generators that the system provides, as the repository `@system`.

Towline's own programs link the static archives, so that they need only libc at run time. Other
workspaces link the shared libraries, which also suit their tests and plug-ins.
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
    "glog": ["libglog", "liblzma"],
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

_REMEDY = "`make deps`, in a checkout of Towline, installs what the build needs."

def _link_flags(ctx, packages):
    options = ["--libs-only-L", "--libs-only-l"] + (["--static"] if ctx.attr.static else [])
    result = ctx.execute(["pkg-config"] + options + packages)
    if result.return_code != 0:
        fail("%s\n%s" % (result.stderr, _REMEDY))
    flags = {flag: True for flag in result.stdout.strip().split(" ") if flag}
    if not ctx.attr.static:
        return flags.keys()

    # Archives refer to each other in circles, hence the group.
    archives = [flag for flag in flags if flag not in _LIBC]
    return [_scoped(["-Bstatic", "--start-group"] + archives + ["--end-group"])]

def _scoped(flags):
    """Returns one linker flag, so that Bazel can neither split nor reorder `flags`."""
    return ",".join(["-Wl", "--push-state"] + flags + ["--pop-state"])

def _library(name, linkopts):
    return "cc_library(name = %r, linkopts = %r)" % (name, linkopts)

def _system_libraries_impl(ctx):
    for program in ["pkg-config"] + _PROGRAMS:
        if not ctx.which(program):
            fail("%s is not installed. %s" % (program, _REMEDY))
    for program in _PROGRAMS:
        ctx.symlink(ctx.which(program), program)

    lines = [
        'package(default_visibility = ["//visibility:public"])',
        "exports_files(%r)" % _PROGRAMS,
    ]
    for name, packages in LIBRARIES.items():
        lines.append(_library(name, _link_flags(ctx, packages) + ["-pthread", "-lm"]))
    ctx.file("BUILD.bazel", "\n".join(lines) + "\n")

system_libraries = repository_rule(
    implementation = _system_libraries_impl,
    attrs = {"static": attr.bool(default = True)},
    local = True,
)
