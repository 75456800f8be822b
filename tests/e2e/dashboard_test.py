"""The dashboard in Chromium, and the metrics in promtool. `make test-web` runs it."""

import os

from chromium import Chromium
from web import AWKWARD, WebTest


class Dashboard(WebTest):
    def setUp(self):
        super().setUp()
        self.serve()
        self.worker(AWKWARD, "--label", f"rack={AWKWARD}")
        command = ["sh", "-c", 'echo "said $0"; printf "\\033[31mbroke $0\\n" >&2; exit 7', "{}"]
        self.towline("map", "--group", AWKWARD, "--", *command, stdin=AWKWARD, status=1)
        self.towline("submit", "--group", "stuck", "--handler", AWKWARD, "x")
        self.towline("submit", "--namespace", "other", "--group", "elsewhere", "--", "true")
        self.towline("emit", "news", "x")
        self.towline("queue", "put", "--address", self.address, "jobs", "x", local=True)

    def test_promtool_accepts_the_metrics(self):
        queue = 'towline_queue_items_waiting{namespace="default",queue="jobs"}'
        self.assertEqual(self.metrics()[queue], 1)
        argv = [os.environ["PROMTOOL"], "check", "metrics"]
        self.finish(self.spawn(argv, stdin=self.fetch("/metrics").text))

    def test_a_walk_through_every_page(self):
        browser = Chromium(self)

        def see(*texts):
            browser.see(*texts)
            self.assertEqual(browser.evaluate("document.querySelectorAll('main img').length"), 0)

        browser.open()
        see("Throughput", "stalled", f"no worker has handler {AWKWARD}")
        browser.click(AWKWARD)
        see("Failed tasks", f"broke {AWKWARD}")
        browser.click("#0")
        see("exit code 7", f"said {AWKWARD}", f"\nbroke {AWKWARD}")
        for page, text in [("workers", f"rack={AWKWARD}"), ("queues", "jobs"), ("topics", "news")]:
            browser.click(page)
            see(text)

        def enter(name, value):
            browser.evaluate(
                f"{{ const box = document.querySelector('[name={name}]'); box.value = '{value}';"
                "box.dispatchEvent(new Event('input', {bubbles: true})); }"
            )

        browser.click("groups")
        see("With failures", "stuck")
        enter("name", "fresh")
        see("No group matches")
        self.towline("submit", "--group", "freshest", "--", "true")
        see("freshest", "succeeded")
        enter("namespace", "other")
        see("elsewhere")

        background = "getComputedStyle(document.body).backgroundColor"
        before = browser.evaluate(background)
        browser.evaluate("document.querySelector('[name=theme]').click()")
        self.assertNotEqual(browser.evaluate(background), before)
        self.assertIsNone(browser.evaluate("window.ran"))
        for url in browser.requests:
            self.assertTrue(url.startswith(self.url) and self.token not in url, url)

        self.server.destroy()
        self.until(lambda: "does not answer" in browser.text())
        self.assertIn("elsewhere", browser.text())
