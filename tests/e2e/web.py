"""A coordinator with `--http`."""

import http.client
import json
import re
from urllib.parse import urlencode

from fixture import TIMEOUT_SECONDS, TowlineTest

# A name that is also markup, and that would end a label of Prometheus.
AWKWARD = '<img src=x onerror="window.ran=1">\\"} é'


class WebTest(TowlineTest):
    tls = None  # An SSLContext, for HTTPS.

    def serve(self, *arguments, **options):
        server = super().serve("--http", "127.0.0.1:0", *arguments, **options)
        self.attach(server)
        return server

    def attach(self, server):
        self.url, port = re.search(r"dashboard at (\S+:(\d+)/)", server.err).groups()
        self.port = int(port)
        path = self.home / ".config/towline/token"
        self.token = path.read_text().strip() if path.exists() else ""

    def fetch(self, path, headers=None, method="GET", body=None):
        """Returns the response, with its `text`. The default headers have the token."""
        if self.tls:
            options = {"timeout": TIMEOUT_SECONDS, "context": self.tls}
            connection = http.client.HTTPSConnection("127.0.0.1", self.port, **options)
        else:
            connection = http.client.HTTPConnection("127.0.0.1", self.port, TIMEOUT_SECONDS)
        if headers is None:
            headers = {"Authorization": f"Bearer {self.token}"}
        try:
            connection.request(method, path, body, headers)
            response = connection.getresponse()
            response.text = response.read().decode()
            return response
        finally:
            connection.close()

    def api(self, route, **parameters):
        response = self.fetch(f"/api/{route}?{urlencode(parameters)}")
        self.assertEqual(response.status, 200, response.text)
        return json.loads(response.text)

    def metrics(self):
        """Maps each sample's name and labels, as they are written, to its value."""
        samples = [line for line in self.fetch("/metrics").text.splitlines() if line[0] != "#"]
        return {line.rpartition(" ")[0]: float(line.rpartition(" ")[2]) for line in samples}

    def group_id(self, name):
        return self.api("groups", name=name)["groups"][0]["id"]
