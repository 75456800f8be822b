#include "cli/records.h"

#include <random>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "cli/items.h"
#include "tests/support/status_matchers.h"
#include "tests/unit/commands/input_fuzzer.h"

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

TEST(Csv, EveryWayOfSavingATableReadsAlike) {
  for (const std::string input : {
           "name,lr\n\"a,b\",0.10\n\"é\n\"\"x\"\"\",1e-3\n",
           "\uFEFFname,lr\r\n\"a,b\",0.10\r\n\"é\r\n\"\"x\"\"\",1e-3",
           "name;lr\ra,b;0.10\r\"é\n\"\"x\"\"\";1e-3\r",
           "NAME\tLr\na,b\t0.10\n\"é\n\"\"x\"\"\"\t1e-3\n",
           "sep=|\nname|lr\na,b|0.10\n\"é\n\"\"x\"\"\"|1e-3\n",
           "My sweep,\n,\nname,lr\n\n\"a,b\",0.10\n  \n,\n\"é\n\"\"x\"\"\",1e-3\n,\n",
           "My sweep, again\n\n\"name \";\"lr\";\na,b; 0.10 ;\n\"é\n\"\"x\"\"\";1e-3;\n",
           "name,lr\n\"a,b\",0.10\n\uFEFFname,lr\n\"é\n\"\"x\"\"\",1e-3\n",
       }) {
    for (const Words& required : {Words(), Words{"lr", "Name"}}) {
      ASSERT_OK_AND_ASSIGN(const Words records, Read(input, Csv(required)));
      EXPECT_THAT(records, ElementsAre("name=a,b|lr=0.10", "name=é\n\"x\"|lr=1e-3")) << input;
    }
  }
}

TEST(Csv, DecimalCommasAreNoDelimiter) {
  EXPECT_THAT(Read("a;b\n0,5;1,5\n2,5;3,5\n", Csv()).value(),
              ElementsAre("a=0,5|b=1,5", "a=2,5|b=3,5"));
  EXPECT_THAT(Read("lr\n0,5\n0,25\n", Csv({"lr"})),
              FailsWith(kBadInput, "line 2 of the input has 2"));
  EXPECT_THAT(Read("lr\n0,5\n0,25\n", Csv()), FailsWith(kBadInput, "line 2"));
  EXPECT_THAT(Read("lr\n0,5\n", {.format = Format::kCsv, .delimiter = ';'}).value(),
              ElementsAre("lr=0,5"));
}

TEST(Csv, HeaderCanBeGivenOrAbsent) {
  EXPECT_THAT(Read("1;2\n3;4\n", Csv()), FailsWith(kBadInput, "--no-header"));
  EXPECT_THAT(Read("1;2\n3;4\n", {.format = Format::kCsv, .header_line = 0}).value(),
              ElementsAre("=1|=2", "=3|=4"));
  EXPECT_THAT(Read("a,\"b\n1;2\n3;4\n", {.format = Format::kCsv, .header_line = 2}).value(),
              ElementsAre("1=3|2=4"));
  EXPECT_THAT(Read(",a\n0,x\n1,y\n", Csv()).value(), ElementsAre("=0|a=x", "=1|a=y"));
  EXPECT_THAT(Read("by,me,\na,b,c\nd,e,f\n", Csv()),
              FailsWith(kBadInput, "line 1 of the input (by"));
  EXPECT_THAT(Read("by 5\" me,\na,b,c\nd,e,f\n", Csv({"b"})).value(), ElementsAre("a=d|b=e|c=f"));
  EXPECT_THAT(Read("", Csv({"a"})).value(), IsEmpty());
  EXPECT_THAT(Read("a,b\n", Csv({"a"})).value(), IsEmpty());
}

TEST(Csv, FullestRowWithTheNamesIsTheHeader) {
  for (const std::string title : {"N,,\n,,\n", "N\nby me\n", "N,2024,\n", ",N,\n"}) {
    EXPECT_THAT(Read(title + "n,lr,seed\n1,2,3\n", Csv({"n"})).value(),
                ElementsAre("n=1|lr=2|seed=3"));
  }
  EXPECT_THAT(Read("n\n1\nn\n2\n3\n4\n", Csv({"n"})).value(), ::testing::SizeIs(5));
  EXPECT_THAT(Read("by;me\nkm/h;b\n1;2\n", Csv({}, {"km/h"})).value(), ElementsAre("km/h=1|b=2"));
  EXPECT_THAT(Read("a,b\nc,d\n", Csv({}, {"a,b"})).value(), ElementsAre("a=c|b=d"));
}

TEST(Csv, WhatIsNotUtf8IsReadAsWindows1252) {
  const std::string input = "lr;H\xF6he\r\n0,1;ok\r\n0,2;\x80\x9F\xDF\r\n";
  EXPECT_THAT(Read(input, Csv({"höhe"})).value(), ElementsAre("lr=0,1|höhe=ok", "lr=0,2|höhe=€Ÿß"));
  EXPECT_THAT(Doubts(input, Csv({"lr"})), ElementsAre(HasSubstr("line 1 of the input is not UTF")));
}

TEST(Csv, ErrorsNameTheCauseAndTheLine) {
  const auto expect = [](const std::string& input, const std::string& message) {
    EXPECT_THAT(Read(input, Csv({"a"})), FailsWith(kBadInput, message));
  };
  expect("T\n\nx;y\np;q\n", "no field {a}: the header in line 3 has x, y");
  expect("a,b\n\"1\n\",2\n3\n", "line 4 of the input has 1 field, but the header in line 1 has 2");
  expect("a,b\n1,2,3\n", "line 2 of the input has 3 fields");
  expect("a,b\n5\" disk,2\n", "line 2 of the input has a stray quote");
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
  EXPECT_THAT(Doubts("T,\na,b\nc,d\n", Csv()),
              ElementsAre(HasSubstr("line 2 of the input is taken")));
  EXPECT_THAT(Doubts("T,\na,b\nc,d\n", Csv({"a"})), IsEmpty());
  EXPECT_THAT(Doubts("a,b\nc,d\n", Csv()), ElementsAre(HasSubstr("give --no-header")));
  EXPECT_THAT(Doubts("a,b\nc,d\n", {.format = Format::kCsv, .header_line = 1}), IsEmpty());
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

absl::StatusOr<RecordOptions> OptionsOf(Words arguments) {
  cli::RecordFlags records;
  cli::Flags flags;
  records.Declare(flags);
  TOWLINE_RETURN_IF_ERROR(flags.Parse(std::move(arguments)).status());
  return records.MakeOptions(/*nul=*/false);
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
  EXPECT_THAT(OptionsOf({"--param", "a="}), FailsWith(kBadInput, "NAME=VALUE"));
  EXPECT_THAT(OptionsOf({"--param", "a=1", "--param", "a=2"}), FailsWith(kBadInput, "twice"));
  EXPECT_THAT(OptionsOf({"--cvs"}), FailsWith(kBadInput, "no flag --cvs; did you mean --csv?"));
  EXPECT_THAT(OptionsOf({"-delim=;"}), FailsWith(kBadInput, "did you mean --delimiter?"));
  EXPECT_EQ(OptionsOf({"--quiet"}).status().message(), "there is no flag --quiet");
}

// The checks are FuzzInput's.
TEST(Fuzz, SeededInputs) {
  const Words tokens = {"a",    "b c",    "1",        "1.0",   ",",    ";",   "\t", "\"",
                        "\n",   "\n",     "\r",       " ",     "é",    "{",   "}",  "[",
                        "]",    "\"a\":", "{}",       "{a}",   "'",    "`",   "$(", ")",
                        "$((",  "${",     "\\",       "<<'a'", "<<a",  "#",   "$'", "\x1a",
                        "\x08", "\x01",   "\xFF\xFE", "case ", "sep=", {'\0'}};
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
