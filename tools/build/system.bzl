"""The libraries and code generators that the system provides, as the repository `@system`.

Libraries are linked from their static archives, so that a binary needs only libc at run time.
"""

# Target name: the pkg-config packages behind it.
_LIBRARIES = {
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
    "crypto": ["libcrypto"],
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

_REMEDY = "`make deps` installs what the build needs."

def _link_flag(ctx, packages):
    """Returns one linker flag, so that Bazel can neither split nor reorder the group."""
    result = ctx.execute(["pkg-config", "--static", "--libs-only-L", "--libs-only-l"] + packages)
    if result.return_code != 0:
        fail("%s\n%s" % (result.stderr, _REMEDY))
    flags = {flag: True for flag in result.stdout.strip().split(" ") if flag}
    archives = [flag for flag in flags if flag not in _LIBC]

    # Archives refer to each other in circles, hence the group.
    return ",".join(
        ["-Wl", "--push-state", "-Bstatic", "--start-group"] + archives +
        ["--end-group", "--pop-state"],
    )

def _library(name, linkopts, deps = []):
    return "cc_library(name = %r, linkopts = %r, deps = %r)" % (name, linkopts, deps)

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
    for name, packages in _LIBRARIES.items():
        lines.append(_library(name, [_link_flag(ctx, packages), "-pthread", "-lm"]))

    # It has no pkg-config file.
    lines.append(_library("csv", ["-l:libcsv.a"]))

    # Reflection registers itself from a static initialiser, which nothing refers to.
    lines.append(_library(
        "grpc_reflection",
        ["-Wl,--push-state,-Bstatic,--whole-archive,-lgrpc++_reflection,--pop-state"],
        deps = [":grpc"],
    ))
    ctx.file("BUILD.bazel", "\n".join(lines) + "\n")

system_libraries = repository_rule(implementation = _system_libraries_impl, local = True)
