"""The manual's shell examples, run from its own text, and its links and flags."""

import hashlib
import json
import re
from pathlib import Path

from fixture import TowlineTest, lines
from readme import ReadmeTest

PAGES = [Path("README.md"), Path("CHANGELOG.md"), *sorted(Path("docs").glob("*.md"))]

# The user's programs. `tail -F` is made to end, and `curl` to stay at home.
PROGRAMS = {
    "bin/convert": 'for last; do :; done; cp "$1" "$last"',
    "bin/curl": 'echo "a needle at $2"',
    "bin/python": 'echo "$*"',
    "bin/tail": 'cat "$2"',
    "etl.sh": 'echo "loaded $1"',
    "ocr.sh": 'cp "$1" "$2"',
    "report.sh": "true",
    "resize.sh": 'cp "$1" "$2"',
    "thumb.sh": 'echo "$1"; [ -e fixed -o "$1" != photos/7.jpg ] && cp "$1" "$2"',
    "train": 'echo "$* on GPU $CUDA_VISIBLE_DEVICES"',
}


def commands_of(page, heading):
    """Returns the commands in a section's shell blocks, indented or fenced, without its output."""
    section = re.search(rf"^#+ {heading}\n(.*?)(?=^#+ |\Z)", Path(page).read_text(), re.M | re.S)[1]
    blocks = re.findall(
        r"^```(\w+)\n(.*?)^```$|(?<=\n\n)((?:    [^\n]*\n+)+)", "\n" + section, re.M | re.S
    )
    text = ""
    for language, fenced, indented in blocks:
        block = fenced if language == "sh" else re.sub(r"(?m)^    ", "", indented)
        text += lines(re.findall(r"(?m)^\$ (.*)", block)) if block.startswith("$") else block
    return re.findall(r"(?ms)^(\S[^\n]*<<'END'.*?^END|\S(?:\\\n|[^\n])*)$", text)


class Examples(ReadmeTest):
    def setUp(self):
        super().setUp()
        self.env["PATH"] = f"{self.home}/bin:{self.env['PATH']}"
        for name, script in PROGRAMS.items():
            self.write(name, f"#!/bin/sh\n{script}\n").chmod(0o755)

    def write(self, name, text="abc\n"):
        path = self.home / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
        return path

    def cluster(self):
        self.serve()
        self.env["TOWLINE_ADDRESS"] = self.address

    def type(self, command):
        """Starts a command, with this test's address and folders."""
        command = re.sub(r"\b(HOST|127\.0\.0\.1):7420", self.address, command)
        command = re.sub(r" /(var/lib|backups)/", " ", command)
        shell = self.spawn(["bash", "-euc", command.removesuffix("&")])
        self.addCleanup(self.end_background_jobs, shell)
        return shell

    def outputs(self, *commands, status=0):
        return [self.finish(self.type(command), status).out for command in commands]

    def test_cli_submit_and_wait(self):
        self.cluster()
        self.worker("a")
        self.write("cat.png")
        printed = self.outputs(*commands_of("docs/cli.md", "submit and wait"))
        self.assertEqual(printed, ["nightly:0\n", "report:0\n", "thumbs:0\n", "loaded eu\n"])

    def test_cli_logs_and_trace(self):
        self.cluster()
        self.worker("a")
        self.towline("map", "--group", "sweep", "--", "echo", stdin=lines("abcd"))
        every, one = self.outputs(*commands_of("docs/cli.md", "logs"))
        self.assertEqual((every, one), ("[0 a] a\n[1 b] b\n[2 c] c\n[3 d] d\n", "d\n"))
        self.outputs(*commands_of("docs/cli.md", "trace"))
        self.assertIn("traceEvents", json.loads((self.home / "sweep.json").read_text()))

    def test_cli_emit_and_listen(self):
        self.cluster()
        self.write("app.log")
        listen, *emit = commands_of("docs/cli.md", "emit and listen")
        listener = self.type(listen)
        self.until(lambda: "listening to" in listener.err, listener)
        self.outputs(*emit)
        self.until(lambda: listener.out == "logs.deploy\tv42 is live\nlogs.app\tabc\n", listener)

    def test_cli_serve_and_workers_then_a_backup(self):
        server = self.type(*commands_of("docs/cli.md", "serve"))
        self.type(f"TOWLINE_ADDRESS={self.address} " + commands_of("docs/cli.md", "Workers")[0])
        self.until(lambda: server.out, server)
        self.assertEqual(self.towline("workers", "--wait", 1, "--json").objects[0]["slots"], 8)
        self.outputs(*commands_of("docs/storage.md", "Backing up a data folder"))
        self.assertTrue((self.home / "monday/towline.db").exists())

    def test_map_resuming(self):
        self.write("files.txt", f"{self.write('a.jpg').name}\n")
        for heading in ["Resuming", "Correcting failures"]:
            self.outputs(*commands_of("docs/map.md", heading))
        self.assertTrue((self.home / "a.png").exists())

    def test_commands(self):
        def output(heading):
            return "".join(self.outputs(*commands_of("docs/commands.md", heading)))

        self.write("sweep.csv", "lr;Batch size\n0,5;32\n")
        self.assertEqual(output("Tables"), "--lr 0,5 --batch 32 on GPU \n")
        self.write("in/a.png")
        output("Files")
        self.assertTrue((self.home / "out/a.png").exists())

        count, compare = commands_of("docs/commands.md", "Scripts")
        self.write("files.txt", f"{self.write('a b').name}\n")
        self.outputs(compare, "gzip 'a b'; echo 'a b.gz' > files.txt", count)
        self.assertEqual(self.words("a b.count"), ["1"])
        self.write("a b.gz", "corrupt")
        self.outputs(count, status=1)

    def test_commands_gpus(self):
        worker, remote, local = commands_of("docs/commands.md", "GPUs")
        self.write("configs.txt", "small\n")
        self.serve()
        self.type(f"TOWLINE_ADDRESS={self.address} {worker}")
        self.assertEqual(self.outputs(remote, local), ["small on GPU 0\n"] * 2)

    def test_recipes_a_batch_that_goes_wrong(self):
        for number in range(100):
            self.write(f"photos/{number}.jpg")
        batch, status, logs, retry = commands_of("docs/recipes.md", "A batch that goes wrong")
        self.outputs(batch, status=1)
        printed = self.outputs(status, logs, *commands_of("docs/cli.md", "status"))
        self.assertRegex("".join(printed), r"(?s)photos/7.jpg +error.*\.jpg\n.*Command: ./thumb.sh")
        self.write("fixed")
        self.outputs(retry)
        self.assertEqual(len(list(self.home.glob("photos/*.png"))), 100)

    def test_recipes_a_sweep(self):
        self.write("sweep.csv", "lr,batch size\n0.1,32\n")
        worker, *sweep, grid = commands_of("docs/recipes.md", "A sweep from a spreadsheet")
        self.assertIn("lr=0.01 seed=3\t-u train.py --lr 0.01 --seed 3\n", self.outputs(grid)[0])
        self.cluster()
        self.type(worker)
        self.assertEqual(self.outputs(*sweep)[-1], "-u train.py --lr 0.1 --batch 32\n")

    def test_recipes_files_and_pipes(self):
        self.write("urls.log", "home\n")
        self.outputs("echo abc | gzip > 'a b.gz'")
        printed = self.outputs(*commands_of("docs/recipes.md", "In a pipe"))
        self.assertEqual(printed, ["a needle at home\n", "1\n"])
        self.write("corrupt.gz")
        self.assertEqual(
            self.outputs(commands_of("docs/recipes.md", "In a pipe")[1], status=1), [""]
        )
        self.cluster()
        self.worker("a")
        self.write("scans/a.tif")
        self.outputs(*commands_of("docs/recipes.md", "Workers that share no filesystem"))
        self.assertEqual(self.words("text/a.txt"), ["abc"])

    def test_from_gnu_parallel(self):
        self.write("a.log")
        self.outputs(commands_of("docs/from-gnu-parallel.md", "From GNU parallel or xargs")[-1])
        self.assertTrue((self.home / "a.log.gz").exists())

    def test_several_items_in_one_command(self):
        names = ["O'Brien", 'say "hi"', " a  b ", "back\\slash", "*", "-n", *map(str, range(120))]
        for name in names:
            self.write(name)
        self.write("files.txt", lines(names))
        recipe = commands_of("docs/from-gnu-parallel.md", "Several items in one command")
        # sha256sum escapes a backslash with another, and marks the line with a third.
        digest = hashlib.sha256(b"abc\n").hexdigest()
        expected = lines(f"{digest}  {name}" for name in names)
        self.assertEqual(self.outputs(*recipe)[0].replace("\\", ""), expected.replace("\\", ""))

    def parts_of_paths(self, program, column):
        """Checks a program against the manual's table, and against what both have in common."""
        parts = ["{.}", "{/}", "{//}", "{/.}"]
        expected = {
            "d.x/a.tar.gz": ["d.x/a.tar", "a.tar.gz", "d.x", "a.tar"],
            "d.x/plain": ["d.x/plain", "plain", "d.x", "plain"],
            "/.a.b": ["/.a", ".a.b", "/", ".a"],
            "a.": ["a", "a.", ".", "a"],
            "d/.env": [None, ".env", "d", None],
            "a/b/": ["a/b/", None, "a", None],
        }
        page = Path("docs/from-gnu-parallel.md").read_text().replace("`", "")
        for item, part, *values in re.findall(
            r"(?m)^\| (\S+) \| (\{\S+) \| (\S+) \| (\S+) \|", page
        ):
            expected[item][parts.index(part)] = values[column].replace("nothing", "")
        run = self.spawn([*program, "echo", ",".join(parts)], stdin=lines(expected))
        self.assertEqual(self.finish(run).out, lines(",".join(row) for row in expected.values()))

    def test_parts_of_a_path(self):
        self.parts_of_paths(["towline", "map"], column=1)

    def test_parts_of_a_path_in_gnu_parallel(self):
        self.parts_of_paths(["parallel", "--keep-order"], column=0)

    def test_pipeline_in_a_data_folder_does_not_expire(self):
        self.write("etl.textproto", 'stages { name: "load" command: "./etl.sh" }')
        self.write("urls.txt")
        self.outputs(*commands_of("docs/pipeline-specs.md", "Resuming") * 2)
        self.assertEqual(self.words("results.txt"), ["loaded", "abc"])
        queues = self.towline("queue", "list", "--data", ".towline", "--json", local=True).objects
        self.assertGreater(min(queue["keep_seconds"] for queue in queues), 99 * 365 * 86400)

    def test_queues(self):
        self.cluster()
        for number in range(12):
            self.write(f"{number}.jpg")
        put, get, spec, worker, run = commands_of("docs/queues.md", "From the shell")
        self.type(worker)
        self.assertEqual(len(self.outputs(put, get, spec, run)[1].split()), 10)
        self.assertEqual(len(list(self.home.glob("*.png"))), 2)


class References(TowlineTest):
    def test_links_between_pages_lead_to_a_heading(self):
        def anchors(page):
            headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
            return {
                "",
                *(re.sub(r"[^\w -]", "", text).replace(" ", "-").lower() for text in headings),
            }

        for page in PAGES:
            for file, anchor in re.findall(
                r"\]\(([\w./-]+\.md|(?=#))#?([^)]*)\)", page.read_text()
            ):
                with self.subTest(f"{page}: {file}#{anchor}"):
                    self.assertIn(anchor, anchors(page.parent / file if file else page))

    def test_the_flags_that_follow_a_subcommand_are_in_its_help(self):
        overview = self.towline("--help", local=True).out
        text = "".join(page.read_text() for page in PAGES).replace("\\\n", "")
        for name in re.findall(r"(?m)^  (\w+)  ", overview):
            action = r" \w+" if name in ("queue", "pipeline") else ""
            uses = re.findall(rf"(?:towline |`)({name}{action}) ([^`|\n;&#]*)", text)
            for words in {words for words, rest in uses if "--" in rest}:
                described = self.towline(*words.split(), "--help", local=True).out
                own = " ".join(f" {rest}".split(" -- ")[0] for same, rest in uses if same == words)
                for flag in set(re.findall(r"(?<= )--[a-z][\w-]*", own)):
                    with self.subTest(f"towline {words} {flag}"):
                        self.assertRegex(described, rf"{flag}(?![\w-])")
