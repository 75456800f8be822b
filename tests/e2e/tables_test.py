"""Tables as `map` reads them, from stdin to the command."""

from fixture import TowlineTest

SHOW = ("printf", "<%s|%s>", "{1}", "{2}")


class Tables(TowlineTest):
    def map(self, *flags, **options):
        return self.towline("map", "--csv", *flags, *SHOW, local=True, **options).out

    def test_nothing_runs_until_the_header_is_settled(self):
        table = "eva,riga\nian,cork\n"
        self.assertEqual(self.map(stdin=table, status=2, says="--header-line 1 or --no-header"), "")
        self.assertEqual(self.map("--no-header", stdin=table), "<eva|riga><ian|cork>")
        self.assertEqual(self.map("--header-line", 1, stdin=table), "<ian|cork>")

    def test_other_encodings_must_be_named(self):
        for encoding, name in [("cp1251", "Ирина"), ("cp932", "佐藤"), ("cp1252", "Zoë")]:
            table = f"{name};1\r\n".encode(encoding)
            self.assertEqual(self.map("--no-header", stdin=table, status=2, says="--encoding"), "")
            read = self.map("--no-header", "--encoding", encoding, stdin=table)
            self.assertEqual(read, f"<{name}|1>")

    def test_values_arrive_as_typed(self):
        table = 'a,b\r\n3.5" disk,"one\r\ntwo"\r\n x,y \r\n'
        read = self.map("--header-line", 1, stdin=table, says="line 4")
        self.assertEqual(read, '<3.5" disk|one\r\ntwo>< x|y >')

    def test_unpaired_quotes_join_no_rows(self):
        table = '1\t"a\n2\tb\n3\tc"\n'
        self.assertEqual(self.map("--no-header", stdin=table, status=2, says="--quotes text"), "")
        read = self.map("--no-header", "--quotes", "text", stdin=table)
        self.assertEqual(read, '<1|"a><2|b><3|c">')
