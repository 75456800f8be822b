#include <cstdint>
#include <map>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/escaping.h"
#include "cli/input/items.h"
#include "cli/shell/flags.h"
#include "cli/shell/terminal.h"
#include "common/text.h"
#include "tests/support/status_matchers.h"

namespace towline::cli {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Optional;
using ::testing::Pair;
using ::towline::testing::FailsWith;
using Items = std::vector<std::string>;
using std::string_literals::operator""s;

constexpr absl::StatusCode kInvalid = absl::StatusCode::kInvalidArgument;

absl::StatusOr<Items> Split(const std::string& input, Separator separator = Separator::kLine,
                            size_t piece_bytes = 65536) {
  Items items;
  ItemSplitter splitter(separator, [&items](std::string item) {
    items.push_back(std::move(item));
    return absl::OkStatus();
  });
  for (size_t at = 0; at < input.size(); at += piece_bytes) {
    TOWLINE_RETURN_IF_ERROR(splitter.Add(input.substr(at, piece_bytes)));
  }
  TOWLINE_RETURN_IF_ERROR(splitter.Finish());
  return items;
}

std::string Utf16(const std::u16string& text, bool big_endian) {
  std::string bytes;
  for (const char16_t unit : u'\uFEFF' + text) {
    bytes += static_cast<char>(big_endian ? unit >> 8 : unit);
    bytes += static_cast<char>(big_endian ? unit : unit >> 8);
  }
  return bytes;
}

TEST(Items, EveryWayOfSavingAFileReadsAlikeWhereverItIsCut) {
  for (const std::string& input : {
           "a b\né€\n😀\n"s,
           "a b\né€\n😀"s,
           "a b\r\né€\r\n😀\r\n"s,
           "a b\ré€\r😀\r"s,
           "\n\r\na b\n\n\né€\n😀\n\n"s,
           "\uFEFFa b\r\n\uFEFFé€\n😀\n"s,
           Utf16(u"a b\r\né€\r\n😀\r\n", false),
           Utf16(u"a b\né€\n😀", true),
       }) {
    for (size_t piece_bytes = 1; piece_bytes <= input.size(); ++piece_bytes) {
      ASSERT_OK_AND_ASSIGN(const Items items, Split(input, Separator::kLine, piece_bytes));
      EXPECT_THAT(items, ElementsAre("a b", "é€", "😀")) << absl::CHexEscape(input);
    }
  }
}

TEST(Items, ShortInputs) {
  for (const char* empty : {"", "\n", "\uFEFF", "\xFF\xFE"}) {
    EXPECT_THAT(Split(empty).value(), IsEmpty());
  }
  EXPECT_THAT(Split("x").value(), ElementsAre("x"));
}

TEST(Items, SpacesAndOtherEncodingsStayAsTheyAre) {
  EXPECT_THAT(Split(" a\t\ncaf\xE9\n").value(), ElementsAre(" a\t", "caf\xE9"));
}

TEST(Items, NulSeparatedBytesAreUntouched) {
  EXPECT_THAT(Split("\xFF\xFE\r\n\0\0\uFEFFz"s, Separator::kNul).value(),
              ElementsAre("\xFF\xFE\r\n", "", "\uFEFFz"));
}

TEST(Items, ErrorsNameTheLine) {
  EXPECT_THAT(Split("a\r\n\r\nb\0c"s), FailsWith(kInvalid, "line 3 of the input has a NUL"));
  EXPECT_THAT(Split(Utf16(u"a\n"s + char16_t{0xD800} + u"b", false)),
              FailsWith(kInvalid, "line 2 of the input is not valid UTF-16"));
  EXPECT_THAT(Split(Utf16(u"a", false) + "b"), FailsWith(kInvalid, "middle of a UTF-16"));
}

TEST(Items, LengthIsLimited) {
  const std::string longest(kMaxItemBytes, 'x');
  EXPECT_OK(Split(longest + "\n"));
  EXPECT_THAT(Split("a\n" + longest + "x"), FailsWith(kInvalid, "line 2 of the input is over"));
}

TEST(ItemKeys, FollowContentAndRepetitionButNotOrder) {
  ItemKeys first;
  const Items keys = {first.Next("abc"), first.Next("b"), first.Next("abc")};
  ItemKeys second;
  EXPECT_EQ(second.Next("b"), keys[1]);
  EXPECT_EQ(second.Next("abc"), keys[0]);
  EXPECT_EQ(second.Next("abc"), keys[2]);
  EXPECT_EQ(absl::BytesToHexString(keys[0]), "ba7816bf8f01cfea414140de5dae2223b00361a3");
  EXPECT_EQ(keys[2], keys[0] + "1");
}

TEST(Printable, EscapesWhatATerminalWouldObey) {
  EXPECT_EQ(Printable("é 😀 ~"), "é 😀 ~");
  EXPECT_EQ(Printable("\x1b[2J\r\n\t\x7f"), R"(\x1b[2J\x0d\n\t\x7f)");
  EXPECT_EQ(Printable("\u009b \x9b \xe2\x82"), R"(\xc2\x9b \x9b \xe2\x82)");
}

TEST(Printable, AnyBytesBecomeUtf8WithoutControls) {
  std::mt19937 random(1);
  for (int round = 0; round < 2000; ++round) {
    std::string bytes(random() % 12, '\0');
    for (char& byte : bytes) byte = static_cast<char>(random());
    const std::string text = Printable(bytes);
    ASSERT_TRUE(IsUtf8(text));
    for (const unsigned char byte : text) ASSERT_TRUE(byte >= 0x20 && byte != 0x7F);
    ASSERT_EQ(Printable(text), text);
  }
}

TEST(Table, AlignsByCharacters) {
  EXPECT_EQ(FormatTable({{"A", "B", "C"}, {"éé", "\n", ""}}), "A   B   C\néé  \\n\n");
}

TEST(Table, PutsNumbersToTheRightAndCountsWideCharactersTwice) {
  EXPECT_EQ(FormatTable({{"NAME", "TOTAL"}, {"写真", "7"}, {"a", "100"}}, {}),
            "NAME  TOTAL\n"
            "写真      7\n"
            "a       100\n");
}

TEST(Table, LosesNothingOnANarrowScreen) {
  const std::vector<Items> rows = {{"INDEX", "ITEM", "MESSAGE"},
                                   {"7", "a.jpg", "convert ended with exit code 1: bad header"}};
  EXPECT_EQ(FormatTable(rows, {.columns = 40}),
            "INDEX  ITEM   MESSAGE\n"
            "7      a.jpg  convert ended with exit\n"
            "              code 1: bad header\n");
  EXPECT_EQ(FormatTable(rows, {.columns = 30}),
            "index: 7\n"
            "  item: a.jpg\n"
            "  message: convert ended with\n"
            "  exit code 1: bad header\n");
  for (size_t columns = 1; columns < 60; ++columns) {
    std::string text = FormatTable(rows, {.columns = columns});
    std::erase_if(text, [](char c) { return c == ' ' || c == '\n'; });
    EXPECT_THAT(text, HasSubstr("convertendedwithexitcode1:badheader")) << columns;
  }
}

TEST(Durations, ReadAndWritten) {
  for (const auto& [text, shown] : std::map<std::string, std::string>{
           {"45", "45s"}, {"1m5s", "1m05s"}, {"2.5h", "2h30m"}, {"30d", "30d00h"}}) {
    absl::Duration duration;
    ASSERT_OK(ParseValue(text, duration));
    EXPECT_EQ(ShortDuration(duration), shown);
  }
  for (const char* text : {"", "soon", "0", "-1s", "inf", "nand", "d", "1e999d"}) {
    absl::Duration duration;
    EXPECT_THAT(ParseValue(text, duration), FailsWith(kInvalid, "such as")) << text;
  }
}

class FlagsTest : public ::testing::Test {
 protected:
  FlagsTest() {
    flags_.Switch("-0,--null", nul_, "");
    flags_.Value("-j,--jobs", "N", jobs_, "How many");
    flags_.Value("--priority", "N", priority_, "");
    flags_.Value("--label", "K=V", labels_, "");
    flags_.Rest(words_);
  }

  Flags flags_;
  bool nul_ = false;
  uint32_t jobs_ = 0;
  int32_t priority_ = 0;
  std::map<std::string, std::string> labels_;
  Items words_;
};

TEST_F(FlagsTest, SetsVariables) {
  ASSERT_OK(flags_.Parse({"-0", "-j4", "--priority", "-5", "--label=a=[b,c]", "--label", "d=e=f"}));
  EXPECT_TRUE(nul_);
  EXPECT_EQ(jobs_, 4U);
  EXPECT_EQ(priority_, -5);
  EXPECT_THAT(labels_, ElementsAre(Pair("a", "[b,c]"), Pair("d", "e=f")));
}

TEST_F(FlagsTest, LeavesACommandAloneWithOrWithoutDashes) {
  const Items command = {"grep", "-j", "[a,b]", "{}", "", "%%", "++", "--help", "--", "-0"};
  for (Items arguments : {Items{"-j", "2"}, Items{"-j", "2", "--"}}) {
    arguments.insert(arguments.end(), command.begin(), command.end());
    ASSERT_OK(flags_.Parse(arguments));
    EXPECT_EQ(words_, command);
    EXPECT_FALSE(nul_);
  }
}

TEST_F(FlagsTest, ErrorsNameTheFlag) {
  EXPECT_THAT(flags_.Parse({"--jbos", "2", "true"}), FailsWith(kInvalid, "no flag --jbos"));
  EXPECT_THAT(flags_.Parse({"-j", "-1"}), FailsWith(kInvalid, "--jobs `-1`: expected a whole"));
  EXPECT_THAT(flags_.Parse({"--label", "a"}), FailsWith(kInvalid, "NAME=VALUE"));
  EXPECT_THAT(flags_.Parse({"--jobs"}), FailsWith(kInvalid, "--jobs"));
}

TEST_F(FlagsTest, ListsItself) {
  EXPECT_THAT(flags_.Parse({"--help"}).value(), Optional(HasSubstr("-j, --jobs N")));
}

}  // namespace
}  // namespace towline::cli
