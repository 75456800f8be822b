"""The protocol as a stock tool sees it. $GRPCURL is the path of grpcurl."""

import base64
import json
import os
import re
from pathlib import Path

from readme import ReadmeTest


class Grpcurl(ReadmeTest):
    def setUp(self):
        super().setUp()
        self.env["PATH"] += f":{Path(os.environ['GRPCURL']).parent}"
        self.serve()
        self.worker("w")

    def call(self, method, request):
        token = (self.home / ".config/towline/token").read_text().strip()
        flags = ["-plaintext", "-H", f"authorization: Bearer {token}", "-d", json.dumps(request)]
        process = self.spawn(["grpcurl", *flags, self.address, method])
        self.until(lambda: process.poll() is not None, process)
        return process.out + process.err

    def test_readme_example(self):
        outputs = re.findall(r'"data": "(.*)"', self.run_example("From any language"))
        self.assertEqual([base64.b64decode(data) for data in outputs], [b"hello"])

    def test_health(self):
        self.assertIn('"SERVING"', self.call("grpc.health.v1.Health/Check", {}))

    def test_bad_requests_get_their_status(self):
        group = {"group": {"name": "g"}}
        for method, request, code in [
            ("Submit", {}, "InvalidArgument"),
            ("Submit", group | {"inputs": [{}]}, "InvalidArgument"),
            ("Submit", group | {"handler": "echo", "inputs": [{}], "first_index": 5}, "OutOfRange"),
            ("WaitAll", {"group": {"name": "absent"}}, "NotFound"),
        ]:
            reply = self.call(f"towline.v1.CoordinatorService/{method}", request)
            self.assertIn(f"Code: {code}", reply)
