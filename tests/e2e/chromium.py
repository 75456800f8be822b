"""Headless Chromium, driven through its DevTools pipe. $CHROMIUM names another program."""

import base64
import itertools
import json
import os
import select
import subprocess

from fixture import TIMEOUT_SECONDS

FLAGS = [
    "--headless",
    "--remote-debugging-pipe",
    "--no-first-run",
    "--hide-scrollbars",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


class Chromium:
    """One tab, which gives a WebTest's token when the browser would ask its user for a password."""

    def __init__(self, test):
        self.test = test
        self.ids = itertools.count(1)
        self.unread = b""
        self.session = None
        self.errors = []  # Exceptions, and what the console shows as errors.
        self.requests = []
        program = os.environ.get("CHROMIUM", "chromium")
        flags = [*FLAGS, f"--user-data-dir={test.home}/chromium"]
        flags += ["--no-sandbox"] if os.geteuid() == 0 else []
        # It reads descriptor 3, and writes to 4.
        argv = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >&2', "sh", program, *flags]
        self.process = test.spawn(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        target = self.call("Target.createTarget", url="about:blank")
        self.session = self.call("Target.attachToTarget", **target, flatten=True)["sessionId"]
        self.call("Fetch.enable", handleAuthRequests=True)
        self.call("Runtime.enable")
        self.call("Log.enable")

    def send(self, method, **params):
        message = {"id": next(self.ids), "method": method, "params": params}
        message |= {"sessionId": self.session} if self.session else {}
        self.process.stdin.write(json.dumps(message).encode() + b"\0")
        return message["id"]

    def receive(self):
        while b"\0" not in self.unread:
            ready = select.select([self.process.stdout], [], [], TIMEOUT_SECONDS)[0]
            more = self.process.stdout.read(1 << 16) if ready else b""
            self.test.assertTrue(more, f"Chromium does not answer: {self.process.err[-2000:]}")
            self.unread += more
        message, _, self.unread = self.unread.partition(b"\0")
        return json.loads(message)

    def call(self, method, **params):
        sent = self.send(method, **params)
        while (message := self.receive()).get("id") != sent:
            self.on_event(message.get("method"), message.get("params"))
        self.test.assertNotIn("error", message)
        return message["result"]

    def on_event(self, name, event):
        if name == "Fetch.requestPaused":
            self.requests.append(event["request"]["url"])
            self.send("Fetch.continueRequest", requestId=event["requestId"])
        elif name == "Fetch.authRequired":
            answer = {"response": "ProvideCredentials", "username": "", "password": self.test.token}
            self.send(
                "Fetch.continueWithAuth", requestId=event["requestId"], authChallengeResponse=answer
            )
        elif name == "Runtime.exceptionThrown" or (
            name == "Log.entryAdded" and event["entry"]["level"] == "error"
        ):
            self.errors.append(event)

    def evaluate(self, expression):
        answer = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        self.test.assertNotIn("exceptionDetails", answer)
        return answer["result"].get("value")

    def open(self, fragment=""):
        self.call("Page.navigate", url=self.test.url + fragment)

    def text(self):
        return self.evaluate("document.querySelector('main')?.innerText ?? ''")

    def see(self, *texts):
        """Waits until the page shows all of them."""

        def shown():
            text = self.text()
            self.test.assertEqual(self.errors, [])
            select.select([self.process.stdout], [], [], 0.05)
            return all(wanted in text for wanted in texts)

        try:
            self.test.until(shown)
        except AssertionError as error:
            error.add_note(f"wanted {texts} in:\n{self.text()}")
            raise

    def click(self, text):
        links = "[...document.querySelectorAll('a')]"
        self.evaluate(f"{links}.find(a => a.textContent === {json.dumps(text)}).click()")

    def screenshot(self, width, height, scheme="light"):
        """Returns a PNG."""
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **size)
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.call("Emulation.setEmulatedMedia", features=features)
        return base64.b64decode(self.call("Page.captureScreenshot")["data"])
