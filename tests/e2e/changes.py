"""What the tests of a resumed `map` share."""

from fixture import TowlineTest

# Shell text for tasks: note the run of item $0 where a scratch folder does not hide it.
NOTE = 'echo "$0" >> "$HOME/ran"; '
LARGE = 5 << 20


class Changes(TowlineTest):
    def write(self, name, text):
        path = self.home / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def read(self, name):
        return (self.home / name).read_text()

    def setUp(self):
        super().setUp()
        self.write("a", "A")
        self.write("b", "B")

    def map(self, *arguments, stdin="a\nb\n", **options):
        return self.towline(
            "map", "--data", "state", *arguments, local=True, stdin=stdin, **options
        )

    def edit_later(self, name, text):
        """Writes a file, with a time of change that is clearly after all so far."""
        now = self.write("clock", "").stat().st_ctime + 0.1
        self.until(lambda: self.write(name, text).stat().st_ctime > now)

    def ran(self):
        """The items that have run since the last call."""
        items = "".join(sorted(self.words("ran")))
        self.write("ran", "")
        return items
