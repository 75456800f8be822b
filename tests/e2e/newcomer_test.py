"""What a newcomer tries first: the demo, the installation and the README."""

import json
import re
import unittest
from pathlib import Path

from fixture import SANITIZED, TOWLINE
from readme import ReadmeTest, example


class Readme(ReadmeTest):
    def test_one_machine(self):
        (self.home / "logs").mkdir()
        for name in ["a.log", "b c.log"]:
            (self.home / "logs" / name).write_text("abc")
        self.assertEqual(self.run_example("On one machine").count("ba7816bf8f01cfea"), 2)
        self.assertTrue((self.home / "logs/b c.log.gz").exists())

    def test_cluster(self):
        self.assertIn(example("On a cluster")["text"], self.run_example("On a cluster"))

    def test_cpp_example_is_the_one_that_is_built(self):
        self.assertEqual(example("From C++")["cpp"], Path("examples/quickstart.cc").read_text())


class Bench(ReadmeTest):
    def figures(self, *flags):
        folder = self.home / "bench"
        command = [TOWLINE, "bench", "--quick", "--json", "--data", folder, *flags]
        figures = json.loads(self.finish(self.spawn(command)).out)
        self.assertEqual(list(folder.iterdir()), [])
        return figures

    def test_speed_is_compared_with_the_floor(self):
        figures = self.figures()
        ratio = figures["map_durable_tasks_per_s"] / figures["floor_items_per_s"]
        self.assertAlmostEqual(figures["map_durable_tasks_per_s_ratio"], ratio, places=2)
        for key in ["queue_hop_items_per_s_ratio", "instance_call_us", "pipeline_packets_per_s"]:
            self.assertGreater(figures[key], 0)

    def test_only_some_workloads(self):
        figures = self.figures("--only", "middleware,pipeline")
        self.assertEqual(set(figures), {"middleware_step_ns", "pipeline_packets_per_s"})
        self.towline("bench", "--only", "mop", local=True, status=2, says="did you mean map")
        self.towline("bench", "--only", "postgres", local=True, status=2, says="--postgres URL")

    def test_scale(self):
        self.assertLessEqual(
            {"idle_cpu_percent", "generator_later_mb"}, set(self.figures("--scale"))
        )


class Scripts(ReadmeTest):
    def script(self, name, *arguments):
        return self.finish(self.spawn([f"tools/{name}", TOWLINE, *arguments], cwd=Path.cwd()))

    def test_demo(self):
        self.assertIn("Both workers took part", self.script("demo.sh").out)
        self.assertEqual(list((self.home / "tmp").iterdir()), [])

    @unittest.skipIf(SANITIZED, "the sanitizers are shared libraries")
    def test_installed_binary_needs_only_libc(self):
        self.script("install.sh", "~/my prefix")
        self.assertTrue((self.home / "my prefix/include/towline/v1/coordinator.proto").exists())
        binary = self.home / "my prefix/bin/towline"
        headers = self.finish(self.spawn(["readelf", "--dynamic", "--sections", binary])).out
        self.assertIn(".symtab", headers)
        needed = re.findall(r"NEEDED.*\[(.*)\]", headers)
        self.assertIn("libc.so.6", needed)
        self.assertEqual([name for name in needed if not re.match(r"lib[cm]\.so|ld-", name)], [])
        self.assertEqual(self.finish(self.spawn([binary, "map", "echo"], stdin="a\n")).out, "a\n")
