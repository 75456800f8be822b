"""What the tests of TLS, tokens and roles share."""

import subprocess
import sys

from fixture import TOWLINE
from support import PythonTest


def flags_of(options):
    """Python's options as the flags of the same names."""
    return [
        word for name, value in options.items() for word in (f"--{name}".replace("_", "-"), value)
    ]


class SecuredTest(PythonTest):
    """It works in its home, and gives no command an address unless told to."""

    def setUp(self):
        super().setUp()
        self.credentials = self.home / "data/credentials"

    def join(self, role):
        return self.credentials / f"{role}.join"

    def token(self, role):
        return self.join(role).read_text().partition("token: ")[2].split()[0]

    def launch(self, *words, **options):
        return self.spawn([TOWLINE, *words], **options)

    def command(self, *words, status=0, says="", **options):
        return self.finish(self.launch(*words, **options), status, says)

    def python_worker(self, *words, **options):
        command = [sys.executable, "-m", "towline.worker", "--processes", 1, *words]
        return self.spawn(command, **options)

    def await_log(self, process, words, count=1):
        self.until(lambda: process.err.count(words) >= count, process)

    def openssl(self, *words):
        subprocess.run(["openssl", *words], cwd=self.home, check=True, capture_output=True)

    def certify(self, name, extension, *, by=None, days=30):
        """Writes NAME.key and NAME.pem, and returns the path of the latter."""
        (self.home / "extension").write_text(extension)
        key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-keyout", f"{name}.key"]
        self.openssl("req", "-new", "-nodes", *key, "-subj", f"/CN={name}", "-out", "request")
        signer = ["-CA", f"{by}.pem", "-CAkey", f"{by}.key"] if by else ["-key", f"{name}.key"]
        terms = ["-days", str(days), "-extfile", "extension"]
        self.openssl("x509", "-req", "-in", "request", *signer, *terms, "-out", f"{name}.pem")
        return self.home / f"{name}.pem"

    def authority(self, name, **options):
        return self.certify(name, "basicConstraints=critical,CA:TRUE", **options)

    def leaf(self, name, by, hosts="IP:127.0.0.1", **options):
        """Returns the options that name its certificate and key."""
        certificate = self.certify(name, f"subjectAltName={hosts}", by=by, **options)
        return {"tls_cert": certificate, "tls_key": certificate.with_suffix(".key")}
