"""The values of --env reach the command and nobody else, and go with their group."""

import functools

from web import WebTest

VALUE = "hunter2-4f1c9e"
# It proves that the value came, and prints none of it.
CHECK = ["sh", "-c", 'echo "${#KEY}"']


class Secrets(WebTest):
    def files_with_the_value(self, folder):
        files = (path for path in (self.home / folder).rglob("*") if path.is_file())
        return [path.name for path in files if VALUE.encode() in path.read_bytes()]

    def test_release_leaves_no_trace_in_the_store(self):
        self.serve()
        (self.home / "large").write_bytes(bytes(1 << 20))  # With it, the command is a blob.
        flags = ["--group", "g", "--env", f"KEY={VALUE}", "--send", "large"]
        self.towline("map", "--detach", *flags, *CHECK, stdin="a\n")
        self.towline("submit", "--group", "g", "--env", "KEY", *CHECK, env={"KEY": VALUE * 2})
        self.restart()
        self.worker("w")
        self.assertEqual(self.towline("wait", "g").out, "14\n28\n")
        self.assertNotEqual(self.files_with_the_value("data"), [])
        self.towline("release", "g")
        self.assertEqual(self.files_with_the_value("data"), [])

    def test_a_read_only_token_does_not_see_it(self):
        self.serve("--role-tokens", "roles", "--token-file", self.home / ".config/towline/token")
        self.worker("w")
        flags = ["--group", "g", "--env", f"KEY={VALUE}"]
        self.towline("map", *flags, "false", stdin="a\n", status=1)
        roles = (self.home / "roles").read_text()
        self.token = roles.partition("\nread-only ")[2].split()[0]
        group = self.group_id("g")
        seen = [self.api("group", id=group), self.api("task", id=group, index=0), self.metrics()]
        for arguments in [["status", "--json"], ["status", "--failed"], ["logs"], ["trace"]]:
            process = self.start(*arguments, "g", env={"TOWLINE_TOKEN": self.token})
            process.wait()
            self.assertNotEqual(process.out + process.err, "")
            self.assertIn(process.returncode, [0, 1], process.err)
            seen.append(process.out + process.err)
        self.assertNotIn(VALUE, str(seen) + self.server.err)

    def test_another_value_is_another_command(self):
        def run(value, *flags, **options):
            flags = ["--data", "state", "--env", f"KEY={value}", *flags]
            script = 'echo "${#KEY}"; [ "$0" = a ] || [ "${#KEY}" = 3 ]'
            return self.towline(
                "map", *flags, "sh", "-c", script, local=True, stdin="a\nb\n", **options
            )

        run(VALUE, status=1)
        run(VALUE, status=1, says="reusing 2")
        run("new", status=2, says="another --env")
        self.assertEqual(run("new", "--retry-failed").out, "14\n3\n")
        run("new", says="reusing 2")
        run(VALUE, status=2, says="another --env")
        run("new", "--fresh")
        self.assertEqual(self.files_with_the_value("state"), [])

    def test_a_bare_retry_has_the_latest_values(self):
        run = functools.partial(self.towline, "map", "--data", "state", local=True)
        job = ["--shell", "[ -e fixed ] && echo {} $MODE"]
        run("--env", "MODE=old", *job, stdin="a\nb\n", status=1)
        (self.home / "fixed").touch()
        run("--retry-failed", "--env", "MODE=new", *job, stdin="a\n")
        self.assertEqual(run("--retry-failed").out, "a new\nb new\n")

    def test_a_pipeline_leaves_none_either(self):
        stage = f"inputs: 'stdin' outputs: 'stdout' environment: 'KEY={VALUE}'"
        (self.home / "spec").write_text(
            f"stages {{ name: 's' {stage} shell: 'echo ${{#KEY}} {{}}' }}"
        )
        self.serve()
        self.worker("w")
        self.assertEqual(self.towline("pipeline", "run", "spec", stdin="a\n").out, "14 a\n")
        self.until(lambda: not self.files_with_the_value("data"))

    def test_too_much_is_refused(self):
        variables = [word for name in "AB" for word in ["--env", f"{name}={'x' * 70_000}"]]
        self.towline("map", *variables, "true", local=True, stdin="a\n", status=3, says="secrets")
