workspace(name = "towline")

load("//tools/build:system.bzl", "system_libraries")

# Bazel would download these three. The stand-ins keep the build offline.
local_repository(
    name = "rules_cc",
    path = "tools/build/offline/rules_cc",
)

local_repository(
    name = "rules_java",
    path = "tools/build/offline/rules_java",
)

local_repository(
    name = "remote_coverage_tools",
    path = "tools/build/offline/remote_coverage_tools",
)

system_libraries(name = "system")
