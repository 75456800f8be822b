#include "cli/input/records.h"

#include <array>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "cli/input/items.h"
#include "tests/cli/input_fuzzer.h"
#include "tests/support/status_matchers.h"

namespace towline::testing {
namespace {

using cli::RecordOptions;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using Format = RecordOptions::Format;
using Words = std::vector<std::string>;

constexpr absl::StatusCode kBadInput = absl::StatusCode::kInvalidArgument;

RecordOptions Csv(Words required = {}, Words possible = {}) {
  return {.format = Format::kCsv, .names = {std::move(required), std::move(possible)}};
}

// Each record as "name=value|name=value".
absl::StatusOr<Words> Read(const std::string& input, const RecordOptions& options) {
  const Parsed parsed = ParseInPieces(input, options, 4096);
  TOWLINE_RETURN_IF_ERROR(parsed.status);
  Words records;
  for (const CommandItem& item : parsed.items) {
    records.push_back(
        absl::StrJoin(item.fields, "|", [](std::string* out, const CommandItem::Field& f) {
          absl::StrAppend(out, FoldFieldName(f.name), "=", f.value);
        }));
  }
  return records;
}

Words Doubts(const std::string& input, RecordOptions options) {
  Words doubts;
  options.on_doubt = [&](const absl::Status& doubt) { doubts.emplace_back(doubt.message()); };
  EXPECT_OK(Read(input, options));
  return doubts;
}

absl::StatusOr<RecordOptions> OptionsOf(Words arguments) {
  cli::RecordFlags records;
  cli::Flags flags;
  records.Declare(flags);
  TOWLINE_RETURN_IF_ERROR(flags.Parse(std::move(arguments)).status());
  return records.MakeOptions(/*nul=*/false);
}

RecordOptions CsvWithHeader(uint64_t line = 1) {
  return {.format = Format::kCsv, .header_line = line};
}

// The records of a table under the flags of `map`, with a command that uses {a}.
absl::StatusOr<Words> ReadWith(const std::string& input, Words flags = {}) {
  flags.emplace_back("--csv");
  TOWLINE_ASSIGN_OR_RETURN(RecordOptions options, OptionsOf(std::move(flags)));
  options.names = {{"a"}};
  options.on_doubt = RecordOptions().on_doubt;
  return Read(input, options);
}

TEST(Csv, EveryWayOfSavingATableReadsAlike) {
  for (const auto& [header_line, input] : std::vector<std::pair<uint64_t, std::string>>{
           {1, "name,lr\n\"a,b\",0.10\n\"é\n\"\"x\"\"\",1e-3\n"},
           {1, "\uFEFFname,lr\r\n\"a,b\",0.10\r\n\"é\n\"\"x\"\"\",1e-3"},
           {1, "name;lr\ra,b;0.10\r\"é\n\"\"x\"\"\";1e-3\r"},
           {1, "NAME\tLr\na,b\t0.10\n\"é\n\"\"x\"\"\"\t1e-3\n"},
           {1, "\"name\"\t\"lr\"\n\"a,b\"\t\"0.10\"\n\"é\n\"\"x\"\"\"\t\"1e-3\"\n"},
           {2, "sep=|\nname|lr\na,b|0.10\n\"é\n\"\"x\"\"\"|1e-3\n"},
           {3, "My sweep,\n,\nname,lr\n\n\"a,b\",0.10\n  \n,\n\"é\n\"\"x\"\"\",1e-3\n,\n"},
           {3, "My sweep, again\n\n\"name \";\"lr\";\na,b;0.10;\n\"é\n\"\"x\"\"\";1e-3;\n"},
           {1, "name , lr\n \"a,b\" , 0.10 \n\"é\n\"\"x\"\"\", 1e-3\n"},
       }) {
    for (const RecordOptions& options : {CsvWithHeader(header_line), Csv({"lr", "Name"})}) {
      ASSERT_OK_AND_ASSIGN(const Words records, Read(input, options));
      EXPECT_THAT(records, ElementsAre("name=a,b|lr=0.10", "name=é\n\"x\"|lr=1e-3")) << input;
    }
  }
}

TEST(Csv, DecimalCommasAreNoDelimiter) {
  EXPECT_THAT(Read("a;b\n0,5;1,5\n2,5;3,5\n", CsvWithHeader()).value(),
              ElementsAre("a=0,5|b=1,5", "a=2,5|b=3,5"));
  EXPECT_THAT(Read("lr\n0,5\n0,25\n", Csv({"lr"})),
              FailsWith(kBadInput, "line 2 of the input has 2"));
  EXPECT_THAT(Read("lr\n0,5\n0,25\n", CsvWithHeader()), FailsWith(kBadInput, "line 2"));
  EXPECT_THAT(ReadWith("a\n0,5\n", {"--delimiter", ";"}).value(), ElementsAre("a=0,5"));
}

TEST(Csv, TwoDelimitersThatFitAreRefused) {
  const std::string numbers = "0,5;1,5\n2,5;3,5\n";
  EXPECT_THAT(ReadWith(numbers, {"--no-header"}),
              FailsWith(kBadInput, "--delimiter ',' or --delimiter ';'"));
  EXPECT_THAT(ReadWith(numbers, {"--no-header", "--delimiter", ";"}).value(),
              ElementsAre("=0,5|=1,5", "=2,5|=3,5"));
  EXPECT_THAT(Read("x, y\tz\n1, 2\t3\n", CsvWithHeader()), FailsWith(kBadInput, "--delimiter tab"));

  // The rows, the quotes or a name can settle it.
  EXPECT_THAT(Read("x,y;z\n1;2\n", CsvWithHeader()).value(), ElementsAre("x,y=1|z=2"));
  EXPECT_THAT(ReadWith("1,\"x;y\"\n", {"--no-header"}).value(), ElementsAre("=1|=x;y"));
  EXPECT_THAT(ReadWith("x,y;a\n1,2;3\n", {"--header-line", "1"}).value(),
              ElementsAre("x,y=1,2|a=3"));
}

TEST(Csv, HeaderIsNeverGuessed) {
  for (const char* input : {"ann,oslo\nbob,rome\n", "1;2\n3;4\n", "ann\n", "name,n\nbob,2\n"}) {
    for (const RecordOptions& options : {Csv(), Csv({}, {"print $1"})}) {
      const Parsed parsed = ParseInPieces(input, options, 4096);
      EXPECT_THAT(parsed.status, FailsWith(kBadInput, "--header-line 1 or --no-header")) << input;
      EXPECT_THAT(parsed.items, IsEmpty());
    }
  }
  EXPECT_THAT(Read("\n", Csv()).value(), IsEmpty());
}

TEST(Csv, HeaderCanBeGivenOrAbsent) {
  EXPECT_THAT(Read("1;2\n3;4\n", CsvWithHeader(0)).value(), ElementsAre("=1|=2", "=3|=4"));
  EXPECT_THAT(Read("a,\"b\n1;2\n3;4\n", CsvWithHeader(2)).value(), ElementsAre("1=3|2=4"));
  EXPECT_THAT(Read(",a\n0,x\n1,y\n", CsvWithHeader()).value(), ElementsAre("=0|a=x", "=1|a=y"));
  EXPECT_THAT(Read("by 5\" me,\na,b,c\nd,e,f\n", Csv({"b"})).value(), ElementsAre("a=d|b=e|c=f"));
  EXPECT_THAT(Read("", Csv({"a"})).value(), IsEmpty());
  EXPECT_THAT(Read("a,b\n", Csv({"a"})).value(), IsEmpty());
  EXPECT_THAT(Read("1,Lee\n2,Smith, Jo\n", CsvWithHeader(0)),
              FailsWith(kBadInput, "line 2 of the input has 3 fields, but the row in line 1"));
}

TEST(Csv, HeaderLineMustHaveTheHeader) {
  EXPECT_THAT(Read("a,b\n1,2\n", CsvWithHeader(3)),
              FailsWith(kBadInput, "line 3 of the input does not exist"));
  for (const char* blank : {"", " ", ",", R"("";"")"}) {
    EXPECT_THAT(Read(absl::StrCat("T\n", blank, "\na,b\n1,2\n"), CsvWithHeader(2)),
                FailsWith(kBadInput, "line 2 of the input has no column names"));
  }
  EXPECT_THAT(Read("\na,b\n1,2\n", CsvWithHeader()), FailsWith(kBadInput, "line 1 of the input"));
  for (const char* empty : {"", "\n", "\n \n\n"}) {
    EXPECT_THAT(Read(empty, CsvWithHeader(2)).value(), IsEmpty());
  }
}

TEST(Csv, RowAboveTheHeaderIsNoTitleIfItCouldBeAnItem) {
  for (const char* sorted : {"1,2\na,b\nc,d\n", "1,2,\na,b,c\n", "1,2,3\na,b\n", "1\na\nc\n"}) {
    EXPECT_THAT(ReadWith(sorted), FailsWith(kBadInput, "line 1 of the input is above the header"));
    EXPECT_OK(ReadWith(sorted, {"--header-line", "2"}));
  }
}

TEST(Csv, RowLikeTheHeaderNeedsAChoice) {
  const std::string joined = "a,b\n1,2\n\uFEFFa,b\n3,4\n";
  EXPECT_THAT(ReadWith(joined), FailsWith(kBadInput, "line 3 of the input is the same as the"));
  EXPECT_THAT(ReadWith(joined, {"--repeated-header", "skip"}).value(),
              ElementsAre("a=1|b=2", "a=3|b=4"));
  EXPECT_THAT(ReadWith(joined, {"--repeated-header", "keep"}).value(),
              ElementsAre("a=1|b=2", "a=a|b=b", "a=3|b=4"));
  EXPECT_THAT(ReadWith("a\n1\na\n").value(), ElementsAre("a=1", "a=a"));
  EXPECT_THAT(ReadWith("a\n1\na\n", {"--repeated-header", "skip"}).value(), ElementsAre("a=1"));
}

TEST(Csv, QuotesThatEncloseNoValueAreText) {
  for (const std::string delimiter : {",", "\t"}) {
    for (const char* value : {"3.5\" disk", "6'2\"", "a \"b\"", "\"Help\" (live)", "x\"\"y"}) {
      EXPECT_THAT(ReadWith(absl::StrCat("a", delimiter, "b\n", value, delimiter, value)).value(),
                  ElementsAre(absl::StrCat("a=", value, "|b=", value)));
    }
  }
  for (const char* value : {R"("say "hi"")", R"("say \"hi\" now")", R"("x,y" z)"}) {
    EXPECT_THAT(ReadWith(absl::StrCat("a,b\n1,", value)), FailsWith(kBadInput, "--quotes text"));
  }
}

TEST(Csv, QuotesThatMayBeTextNeedAChoice) {
  const std::string unpaired = "a\tb\n1\t\"x\n2\ty\n3\t5\"\n";
  EXPECT_THAT(ReadWith(unpaired), FailsWith(kBadInput, "line 2 of the input opens a quote that"));
  EXPECT_THAT(ReadWith(unpaired, {"--quotes", "text"}).value(),
              ElementsAre("a=1|b=\"x", "a=2|b=y", "a=3|b=5\""));
  EXPECT_THAT(ReadWith(unpaired, {"--quotes", "csv"}).value(), ElementsAre("a=1|b=x\n2\ty\n3\t5"));

  const std::string enclosed = "a\tb\n1\t\"x\"\n";
  EXPECT_THAT(ReadWith(enclosed), FailsWith(kBadInput, "line 2 of the input has \"x\"; give"));
  EXPECT_THAT(ReadWith(enclosed, {"--quotes", "text"}).value(), ElementsAre("a=1|b=\"x\""));
  EXPECT_THAT(ReadWith(enclosed, {"--quotes", "csv"}).value(), ElementsAre("a=1|b=x"));
  EXPECT_THAT(ReadWith("a\tb\n\"5\"\"\"\t\"x\"\n").value(), ElementsAre("a=5\"|b=x"));

  // A quote that is open under the right delimiter must not leave the choice to a wrong one.
  for (const int rows : {1, 100}) {
    std::string open = "1\t\"x\n";
    for (int i = 0; i < rows; ++i) open += "2\ty\n";
    EXPECT_THAT(ReadWith(open, {"--no-header"}), FailsWith(kBadInput, "line 1 of the input opens"));
  }

  // With commas, quotes enclose values, unless the lines could be rows, and the file has not shown
  // that it quotes; or it has shown that it leaves some quotes bare.
  EXPECT_THAT(ReadWith("a,b\n1,\"x\n2,5\"\n"), FailsWith(kBadInput, "line 2 of the input opens"));
  EXPECT_THAT(ReadWith("a,b\n\"x,1\n2,2\n5\",3\n"), FailsWith(kBadInput, "--quotes text"));
  EXPECT_THAT(ReadWith("a,b\n1,\"x\ny, z\"\n").value(), ElementsAre("a=1|b=x\ny, z"));
  EXPECT_THAT(ReadWith("a,b\n1,\"x,\n2,5\"\n").value(), ElementsAre("a=1|b=x,\n2,5"));
  EXPECT_THAT(ReadWith("a,b\n0,\",\"\n1,\"x\n2,5\"\n").value(),
              ElementsAre("a=0|b=,", "a=1|b=x\n2,5"));
  EXPECT_THAT(ReadWith("a,b\n0,3\"\n1,\"x\n2,5\"\n"), FailsWith(kBadInput, "line 3 of the input"));
}

TEST(Csv, LineBreaksInOneColumnNeedAChoice) {
  const std::string rows = "\"x\ny\n5\"\nz\n";
  EXPECT_THAT(ReadWith("a\n" + rows), FailsWith(kBadInput, "line 2 of the input opens a quote"));
  EXPECT_THAT(ReadWith("a,\n\"x,\n5\",\n"), FailsWith(kBadInput, "--quotes csv"));
  for (const uint64_t header_line : {0, 1}) {
    EXPECT_THAT(Read(rows, CsvWithHeader(header_line)), FailsWith(kBadInput, "--quotes csv"));
  }
  EXPECT_THAT(ReadWith("a\n" + rows, {"--quotes", "text"}).value(),
              ElementsAre("a=\"x", "a=y", "a=5\"", "a=z"));
  EXPECT_THAT(ReadWith("a\n" + rows, {"--quotes", "csv"}).value(), ElementsAre("a=x\ny\n5", "a=z"));
}

TEST(Csv, LineBreaksInQuotesStayAsTheyAre) {
  const std::string value = "1\r\n2\n3\r4\r\n\r\n\n\r";
  for (size_t piece_bytes = 1; piece_bytes < 5; ++piece_bytes) {
    const Parsed parsed = ParseInPieces("a,b\r\n\"" + value + "\",x\r\n", Csv({"a"}), piece_bytes);
    ASSERT_EQ(parsed.items.size(), 1);
    EXPECT_EQ(parsed.items[0].fields[0].value, value);
  }
}

TEST(Csv, SpacesStayUnlessTheyAreLayout) {
  EXPECT_THAT(ReadWith("a,b\n x ,y\t\n").value(), ElementsAre("a= x |b=y\t"));
  EXPECT_THAT(ReadWith("a,b\n x ,\" y\"\n", {"--spaces", "trim"}).value(), ElementsAre("a=x|b= y"));
  EXPECT_THAT(ReadWith("a, b\nx , y\n").value(), ElementsAre("a=x|b=y"));
  EXPECT_THAT(ReadWith("a, b\nx, y\n", {"--spaces", "keep"}).value(), ElementsAre("a=x|b= y"));
  EXPECT_THAT(ReadWith("x, y\n", {"--no-header"}), FailsWith(kBadInput, "--spaces trim"));
}

TEST(Csv, FullestRowWithTheNamesIsTheHeader) {
  for (const std::string title : {"N,,\n,,\n", "N\nby me\n", ",N,\n"}) {
    EXPECT_THAT(Read(title + "n,lr,seed\n1,2,3\n", Csv({"n"})).value(),
                ElementsAre("n=1|lr=2|seed=3"));
  }
  EXPECT_THAT(Read("n\n1\nn\n2\n3\n4\n", Csv({"n"})).value(), ::testing::SizeIs(5));
  EXPECT_THAT(Read("by me\nkm/h;b\n1;2\n", Csv({}, {"km/h"})).value(), ElementsAre("km/h=1|b=2"));
  EXPECT_THAT(Read("a,b\nc,d\n", Csv({}, {"a,b"})), FailsWith(kBadInput, "--no-header"));
}

TEST(Encoding, IsNeverGuessed) {
  for (const RecordOptions& options : {CsvWithHeader(), {.format = Format::kJsonLines}}) {
    const absl::Status status = Read("1\n\"\xDE\xEB\xFF\"\n", options).status();
    EXPECT_THAT(status, FailsWith(kBadInput, "line 2 of the input is not UTF-8"));
    EXPECT_THAT(status, FailsWith(kBadInput, "--encoding"));
  }
}

TEST(Encoding, OneThatIsNamedIsReadWhereverTheInputIsCut) {
  for (const auto& [encoding, bytes, text] : std::vector<std::array<std::string, 3>>{
           {"windows-1252", "\x80\xDF", "€ß"},
           {"CP1251", "\xDE\xEB\xFF", "Юля"},
           {"CP932", "\x83\x7C\x95\x5C", "ポ表"},         // With the bytes of "|" and "\".
           {"ISO-2022-JP", "\x1B$B$\"$,\x1B(B", "あが"},  // With a quote and a comma.
           {"CP1258", "a", "a"},                          // Held back for an accent.
       }) {
    for (const Format format : {Format::kLines, Format::kNul, Format::kCsv}) {
      const RecordOptions options = {.format = format, .encoding = encoding, .header_line = 0};
      for (size_t piece_bytes = 1; piece_bytes <= bytes.size(); ++piece_bytes) {
        const Parsed parsed = ParseInPieces(bytes, options, piece_bytes);
        ASSERT_EQ(parsed.items.size(), 1) << encoding << ": " << parsed.status;
        EXPECT_EQ(parsed.items[0].text, text);
      }
    }
  }
  const Parsed wide = ParseInPieces(std::string(60'000, '\x80'), {.encoding = "CP1252"}, 65536);
  EXPECT_EQ(wide.items.at(0).text.size(), 180'000);
}

TEST(Encoding, MustAgreeWithAByteOrderMark) {
  const std::string wide("\xFF\xFEx\0", 4);
  for (const size_t piece_bytes : {1, 4096}) {
    const auto parse = [piece_bytes](const std::string& input, const char* encoding) {
      return ParseInPieces(input, {.encoding = encoding}, piece_bytes);
    };
    EXPECT_THAT(parse("\uFEFFé", "CP1252").status, FailsWith(kBadInput, "mark of UTF-8"));
    EXPECT_THAT(parse(wide, "UTF-16BE").status, FailsWith(kBadInput, "mark of UTF-16"));
    EXPECT_EQ(parse("\uFEFFé", "utf8").items.at(0).text, "é");
    EXPECT_EQ(parse(wide, "UTF-16LE").items.at(0).text, "x");
    EXPECT_EQ(parse("\xEF\xBB", "CP1252").items.at(0).text, "ï»");
  }
}

TEST(Encoding, ErrorsNameTheLine) {
  const Parsed parsed = ParseInPieces("a\nb\x81\n", {.encoding = "CP1252"}, 4096);
  EXPECT_THAT(parsed.status, FailsWith(kBadInput, "line 2 of the input is not valid CP1252"));
  EXPECT_EQ(parsed.items.size(), 1);
  EXPECT_THAT(Read("a\n\x83", {.encoding = "CP932"}), FailsWith(kBadInput, "line 2 of the input"));
  EXPECT_THAT(OptionsOf({"--encoding", "runes"}), FailsWith(kBadInput, "`iconv -l`"));
}

TEST(Csv, ErrorsNameTheCauseAndTheLine) {
  const auto expect = [](const std::string& input, const std::string& message) {
    EXPECT_THAT(Read(input, Csv({"a"})), FailsWith(kBadInput, message));
  };
  expect("T\n\nx;y\np;q\n", "no field {a}: the header in line 3 has x, y");
  expect("a,b\n\"1\n\",2\n3\n", "line 4 of the input has 1 field, but the header in line 1 has 2");
  expect("a,b\n1,2,3\n", "line 2 of the input has 3 fields");
  expect("a,b\n\"5\" disk\",2\n", "line 2 of the input has a stray quote");
  expect("a,b\n\"1,2\n3,4\n", "line 2 of the input opens a quote that is never closed");
  expect("a,b\n\"1,2\n\"3\",4\n", "line 2 of the input opens a quote that is not closed properly");
  expect("a,b\n" + std::string(20000, ','), "over 16384 fields");
  const std::string half(cli::kMaxItemBytes / 2, 'x');
  expect(absl::StrCat("a,b\n\"", half, "\n", half, "\n"),
         "line 2 of the input begins a row of over");
}

TEST(Csv, RowIsHandedOnAsSoonAsItIsWhole) {
  int count = 0;
  const auto parser = cli::RecordParser::Create(Csv({"a"}), [&count](const CommandItem& /*item*/) {
    ++count;
    return absl::OkStatus();
  });
  ASSERT_OK(parser->Add("a;b\n1;2\n3;"));
  EXPECT_EQ(count, 1);
}

TEST(Csv, TextIsJsonAndIdentityIgnoresTheSpelling) {
  const auto first = [](const std::string& input) {
    return ParseInPieces(input, Csv({"a"}), 4096).items.at(0);
  };
  EXPECT_EQ(first("a,b\n\"x\"\"\n\",1.0\n").text, R"({"a":"x\"\u000a","b":"1.0"})");
  EXPECT_EQ(first("a\nx\n").text, "x");
  EXPECT_EQ(cli::ItemIdentity(first("A;B c\n1;2\n")), "1:a1:13:b_c1:2");
  EXPECT_EQ(cli::ItemIdentity(first("a,b_c\n1,2\n")), "1:a1:13:b_c1:2");
}

TEST(Records, SlipsAreToldOnce) {
  EXPECT_THAT(Doubts("a\nb \nc \n", {}), ElementsAre(HasSubstr("line 2 of the input ends with")));
  EXPECT_THAT(
      Doubts("a,b\n,kg\n,2\nTotal,2\n", Csv({"a"})),
      ElementsAre(HasSubstr("line 2 of the input has nothing in {a}"), HasSubstr("totals")));
  EXPECT_THAT(Doubts("T,\na,b\nc,d\n", Csv({"a"})),
              ElementsAre(HasSubstr("line 2 of the input is the header")));
  EXPECT_THAT(Doubts("a,b\nc,d \ne ,f\n", Csv({"a"})), ElementsAre(HasSubstr("--spaces trim")));
  EXPECT_THAT(Doubts("T,\na,b\nc,d\n", CsvWithHeader(2)), IsEmpty());
}

TEST(Lines, BlankOnesGoAndAllElseStays) {
  const Parsed parsed = ParseInPieces(" a \n \t\n\ncaf\xE9", {}, 1);
  ASSERT_EQ(parsed.items.size(), 2);
  EXPECT_EQ(parsed.items[0].text, " a ");
  EXPECT_EQ(parsed.items[1].text, "caf\xE9");
  EXPECT_EQ(parsed.items[1].line, 4);
}

TEST(JsonLines, ValuesAreAsTyped) {
  EXPECT_THAT(
      Read(R"({"a":1.10, "b" : -0 ,"c":1E3,"d":123456789012345678901234567890,"e":null,"f":true})"
           "\r\n\n"
           R"( {"s":"\u00e9\n\"","l":[1.50, {"k":"]"}],"o":{ },"z":0} )"
           "\n[1.0,\"x\",[2]]\n\"s\"\n7.0\n{}",
           {.format = Format::kJsonLines})
          .value(),
      ElementsAre("a=1.10|b=-0|c=1E3|d=123456789012345678901234567890|e=null|f=true",
                  "s=é\n\"|l=[1.50, {\"k\":\"]\"}]|o={ }|z=0", "=1.0|=x|=[2]", "=s", "=7.0",
                  "={}"));
}

TEST(JsonLines, ErrorsNameTheCauseAndTheLine) {
  const auto expect = [](const std::string& input, const std::string& message) {
    EXPECT_THAT(Read(input, {.format = Format::kJsonLines}), FailsWith(kBadInput, message));
  };
  expect("{}\n\n{\"a\":1,}\n",
         "line 3 of the input is not one JSON value: at column 8, unexpected");
  expect("\"caf\xE9\"\n", "line 1 of the input is not UTF-8");
  expect("{} {}\n", "expected end of input");
  expect("[{\"a\":1}]\n", "jq -c '.[]'");
  expect("{\n\"a\":1}\n", "jq -c .");
  expect("[1," + std::string(1'000'000, '['), "line 1");
}

TEST(Grid, LastParameterVariesFastest) {
  ASSERT_OK_AND_ASSIGN(const RecordOptions options,
                       OptionsOf({"--param", "lr=0.10,1e-3", "--param", "s=[a\\,b],"}));
  Words texts;
  ASSERT_OK(cli::ReadRecords(options, cli::Latch(), [&texts](const CommandItem& item) {
    texts.push_back(item.text);
    return absl::OkStatus();
  }));
  EXPECT_THAT(texts, ElementsAre(R"({"lr":"0.10","s":"[a,b]"})", R"({"lr":"0.10","s":""})",
                                 R"({"lr":"1e-3","s":"[a,b]"})", R"({"lr":"1e-3","s":""})"));
}

TEST(RecordFlags, RefuseWhatDoesNotGoTogether) {
  EXPECT_THAT(OptionsOf({"--csv", "--jsonl"}), FailsWith(kBadInput, "only one"));
  EXPECT_THAT(OptionsOf({"--no-header"}), FailsWith(kBadInput, "need --csv"));
  EXPECT_THAT(OptionsOf({"--csv", "--delimiter", "ab"}), FailsWith(kBadInput, "one ASCII"));
  EXPECT_THAT(OptionsOf({"--csv", "--quotes", "no"}), FailsWith(kBadInput, "`csv` or `text`"));
  EXPECT_THAT(OptionsOf({"--param", "a="}), FailsWith(kBadInput, "NAME=VALUE"));
  EXPECT_THAT(OptionsOf({"--param", "a=1", "--param", "a=2"}), FailsWith(kBadInput, "twice"));
  EXPECT_THAT(OptionsOf({"--cvs"}), FailsWith(kBadInput, "no flag --cvs; did you mean --csv?"));
  EXPECT_THAT(OptionsOf({"-delim=;"}), FailsWith(kBadInput, "did you mean --delimiter?"));
  EXPECT_EQ(OptionsOf({"--quiet"}).status().message(), "there is no flag --quiet");
}

// The checks are FuzzInput's.
TEST(Fuzz, SeededInputs) {
  const Words tokens = {"a",    "b c",    "1",        "1.0",   ",",    ";", "\t", "\"",
                        "\n",   "\n",     "\r",       " ",     "é",    "{", "}",  "[",
                        "]",    "\"a\":", "{}",       "{a}",   "'",    "`", "$(", ")",
                        "$((",  "${",     "\\",       "<<'a'", "<<a",  "#", "$'", "\x1a",
                        "\x08", "\x01",   "\xFF\xFE", "case ", "sep=", "|", ">",  {'\0'}};
  std::mt19937 random(1);
  for (int round = 0; round < 30'000; ++round) {
    std::string input(1, static_cast<char>(round));
    const size_t range = round % 2 == 0 ? 13 : tokens.size();
    for (size_t count = random() % 24; count > 0; --count) input += tokens[random() % range];
    FuzzInput(input);
  }
}

}  // namespace
}  // namespace towline::testing
