"""The images carry the modules that their libc needs to read other encodings than UTF-8."""

from containers import ContainerTest

MAP = ["map", "--dry-run", "--csv", "--no-header"]


class EncodingsTest(ContainerTest):
    def read(self, image, data, *flags):
        run = ["run", "--rm", "--interactive", "--pull=never", "--network=none", *image]
        return self.podman(*run, *MAP, *flags, "echo", stdin=data)

    def test_both_images_read_them(self):
        for image in [["towline"], ["--env=GCONV_PATH=/opt/towline/lib/gconv", "towline-worker"]]:
            self.assertEqual(self.read(image, "東京".encode("utf-16")), "echo '東京'")
            named = self.read(image, "東京".encode("euc-jp"), "--encoding", "EUC-JP")
            self.assertEqual(named, "echo '東京'")
