"""`towline trace`, read by the rules of Perfetto's importer."""

import collections
import itertools
import json
from decimal import Decimal

from fixture import HOLD, TowlineTest, lines


class TraceTest(TowlineTest):
    def slices(self, *arguments, **options):
        """Returns the slices by index, each with its `worker`, once the whole has been checked."""
        text = self.towline("trace", *arguments, **options).out
        events = json.loads(text.encode(), parse_float=Decimal)["traceEvents"]
        names = {event["tid"]: event for event in events if event["ph"] == "M"}
        tracks = collections.defaultdict(list)
        for event in (event for event in events if event["ph"] == "X"):
            self.assertEqual(names[event["tid"]]["pid"], event["pid"])
            event["worker"] = names[event["pid"]]["args"]["name"]
            tracks[event["tid"]].append(event)
        for track in tracks.values():
            track.sort(key=lambda event: event["ts"])
            self.assertGreaterEqual(track[0]["ts"], 0)
            for before, after in itertools.pairwise(track):
                self.assertLess(before["ts"] + before["dur"], after["ts"])
        slices = sorted(itertools.chain(*tracks.values()), key=lambda event: event["args"]["index"])
        self.assertEqual(len(events), len(names) + len(slices))
        return slices

    def test_a_data_folder_has_each_task_with_its_length_and_fate(self):
        script = 'case {} in bad) exit 3;; shaky) [ "$TOWLINE_ATTEMPT" = 2 ];; esac'
        folder = ["--data", "data"]
        flags = [*folder, "--group", "g", "--retries", 1, "--json", "--shell", script]
        items = lines(["good", "bad", "shaky"])
        tasks = self.towline("map", *flags, stdin=items, local=True, status=1).objects

        slices = self.slices(*folder, "g", local=True)
        self.assertEqual(
            [(event["cat"], event["name"]) for event in slices],
            [
                ("succeeded", "good"),
                ("failed", "[failed, attempt 2] bad"),
                ("succeeded", "[attempt 2] shaky"),
            ],
        )
        for task, event in zip(tasks, slices, strict=True):
            self.assertAlmostEqual(float(event["dur"]) / 1e6, task["run_seconds"], places=9)
            self.assertEqual(event["worker"], task["worker"])
            self.assertIn(script, event["args"]["command"])
        self.assertIn("exit code 3", slices[1]["args"]["message"])

    def test_running_tasks_have_a_track_each_and_waiting_ones_none(self):
        self.serve()
        self.worker("a")
        self.worker("b", slots=1)
        hold = ["--", "sh", "-c", HOLD, "{}"]
        self.towline("map", "--group", "g", "--detach", *hold, stdin=lines(range(5)))
        self.await_started(3)
        self.towline("cancel", "g", "--index", 4)

        def once_they_are_long():
            slices = self.slices("g")
            return all(event["dur"] > 50_000 for event in slices[:3]) and slices

        *running, cancelled = self.until(once_they_are_long)
        self.assertEqual([event["name"] for event in running], [f"[running] {n}" for n in range(3)])
        self.assertEqual(sorted(event["worker"] for event in running), ["a", "a", "b"])
        self.assertEqual(len({event["tid"] for event in running}), 3)
        self.assertEqual((cancelled["name"], cancelled["worker"]), ("[cancelled] 4", "(no worker)"))

    def test_batches_of_tiny_tasks_share_few_tracks(self):
        self.serve()
        self.worker("a")
        count = 20_000  # More than it lays out at once.
        self.towline("map", "--group", "g", "--handler", "echo", stdin=lines(range(count)))
        slices = self.slices("g")
        self.assertEqual([event["name"] for event in slices], [str(n) for n in range(count)])
        self.assertEqual(slices[0]["args"]["handler"], "echo")
        self.assertLess(len({event["tid"] for event in slices}), 20)

    def test_text_stays_text(self):
        self.serve()
        name = '"}],\\ä'
        self.worker(name)
        items = b'"},{"ph":"E\0a\\n\n\x1b\xff\0' + "é".encode() * 5000 + b"\0"
        self.towline("map", "-0", "--group", name, "--", "true", name, "{}", stdin=items)
        first, second, long = self.slices(name)
        self.assertEqual((first["name"], first["worker"]), ('"},{"ph":"E', name))
        self.assertEqual(second["name"], r"a\n\n\x1b\xff")
        self.assertRegex(long["name"], r"^é{50,100}\.\.\.é{50,100}$")

    def test_a_group_that_has_not_begun_is_empty_and_an_unknown_one_refused(self):
        self.serve()
        self.towline("submit", "--group", "g", "--", "true")
        self.assertEqual(self.slices("g"), [])
        self.assertEqual(self.towline("trace", "h", status=3, says="`h`").out, "")
