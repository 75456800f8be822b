"""Runs the system's protoc. WORKSPACE files load this one, so it can load no other repository."""

# Where Towline's files are, if it is a dependency of another workspace. Otherwise it is empty.
EXTERNAL_ROOT = Label("//:WORKSPACE").workspace_root

# As labels, these mean Towline's `@system` even in a module that does not see it.
_PROTOBUF = Label("@system//:protobuf")
_PROTOC = Label("@system//:protoc")
_GRPC_PLUGIN = Label("@system//:grpc_cpp_plugin")

def _from_execroot(folder):
    """Returns the path that an action needs for a folder of the calling package's repository."""
    repository = native.repository_name().lstrip("@")
    return "external/%s/%s" % (repository, folder) if repository else folder

def generate(name, srcs, imports, root, stubs = False):
    """Generates C++ from .proto files.

    Args:
      name: The library that will compile it.
      srcs: The .proto files.
      imports: The .proto files that they import.
      root: The folder that import paths start from.
      stubs: Whether to generate the gRPC stubs of their services, or else their messages.

    Returns:
      The `hdrs` and `srcs` of the library.
    """
    root = _from_execroot(root)
    flags = ["-I" + root, "--%s_out=$(GENDIR)/%s" % ("grpc" if stubs else "cpp", root)]
    if imports:
        flags.append("-I" + (EXTERNAL_ROOT + "/proto" if EXTERNAL_ROOT else "proto"))
    if stubs:
        flags.append("--plugin=protoc-gen-grpc=$(location %s)" % _GRPC_PLUGIN)
    stems = [src[:-len(".proto")] + (".grpc.pb" if stubs else ".pb") for src in srcs]
    files = {"hdrs": [stem + ".h" for stem in stems], "srcs": [stem + ".cc" for stem in stems]}
    native.genrule(
        name = name + "_generated",
        srcs = srcs + imports,
        outs = files["hdrs"] + files["srcs"],
        cmd = " ".join(["$(location %s)" % _PROTOC] + flags + ["$(location %s)" % s for s in srcs]),
        tools = [_PROTOC] + ([_GRPC_PLUGIN] if stubs else []),
    )
    return files

def user_messages(cc_library, name, srcs, imports = [], root = ".", deps = [], **kwargs):
    """Another project's messages, compiled by the rule `cc_library`. See generate for the rest."""
    kwargs.update(generate(name, srcs, imports, root))
    cc_library(name = name, copts = ["-std=c++20"], deps = deps + [_PROTOBUF], **kwargs)
