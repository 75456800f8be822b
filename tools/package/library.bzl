"""What `make install` needs to know of the C++ libraries."""

load("//tools/build:system.bzl", "LIBRARIES")

def _write_lines(ctx, suffix, lines):
    file = ctx.actions.declare_file(ctx.label.name + suffix)
    ctx.actions.write(file, "".join([line + "\n" for line in sorted(depset(lines).to_list())]))
    return file

def _installed_library_impl(ctx):
    infos = [dep[CcInfo] for dep in ctx.attr.deps]
    headers = [file.path for info in infos for file in info.compilation_context.direct_public_headers]
    objects = []
    packages = []
    for linked in cc_common.merge_cc_infos(cc_infos = infos).linking_context.linker_inputs.to_list():
        for library in linked.libraries:
            objects.extend(library.pic_objects)
        if linked.owner.workspace_name == "system":
            packages.extend(LIBRARIES.get(linked.owner.name, []))

    archive = ctx.actions.declare_file("lib%s.a" % ctx.label.name)
    ctx.actions.run_shell(
        inputs = objects,
        outputs = [archive],
        command = 'ar qcsD "$@"',  # Appends, so that two objects can have one name.
        arguments = [file.path for file in [archive] + objects],
        use_default_shell_env = True,
    )
    lists = [_write_lines(ctx, ".headers", headers), _write_lines(ctx, ".packages", packages)]
    return [DefaultInfo(files = depset([archive] + lists))]

installed_library = rule(
    doc = """Writes libNAME.a, with the objects of `deps` and of all that they depend on;
    NAME.headers, the paths of the public headers of `deps`; and NAME.packages, the pkg-config
    packages that the objects need.""",
    implementation = _installed_library_impl,
    attrs = {"deps": attr.label_list(providers = [CcInfo])},
)
