"""An expired group's name is remembered."""

from fixture import TowlineTest


class Expiry(TowlineTest):
    def expire(self, group):
        expired = f"group `{group}` expired at 20"
        self.until(lambda: expired in self.start_and_wait("status", group).err)

    def start_and_wait(self, *arguments):
        process = self.start(*arguments)
        process.wait()
        return process

    def setUp(self):
        super().setUp()
        self.serve()
        self.worker("w")

    def test_an_index_is_not_handed_out_again(self):
        self.towline("submit", "--group", "jobs", "--keep", "1ms", "echo", "first")
        self.expire("jobs")
        self.restart()
        run = self.towline(
            "submit", "--group", "jobs", "--key", "k", "echo", "next", says="expired"
        )
        self.assertEqual(run.out, "jobs:1\n")
        expired = {"status": 3, "says": "task 0 of group `jobs` expired at 20"}
        self.towline("wait", "jobs", "--index", 0, **expired)
        self.towline("submit", "--after", "jobs:0", "true", **expired)
        self.towline("submit", "--after", "jobs", "true")
        self.assertEqual(self.towline("wait", "jobs").out, "next\n")
        self.assertEqual(self.towline("logs", "jobs", "-f").out, "next\n")
        self.towline("wait", "default")

    def test_map_says_that_its_group_has_expired(self):
        job = ["--group", "g", "--shell", "echo {#}{}; [ {} = a ]"]
        self.towline("map", "--detach", "--keep", "1s", *job, stdin="a\nb\n")
        self.expire("g")
        run = self.towline("map", *job, stdin="a\nb\n", status=1, says="`g` expired at 20")
        self.assertEqual(run.out, "3a\n4b\n")
        self.assertEqual(self.towline("map", "--retry-failed", *job[:2], "echo").out, "3a\nb\n")
        self.assertEqual(self.towline("map", "--fresh", *job, stdin="a\n").out, "1a\n")
