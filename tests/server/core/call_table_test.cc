#include "server/core/calls/call_table.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <map>
#include <string>

#include "absl/strings/str_cat.h"

namespace towline::testing {
namespace {

using google::protobuf::Descriptor;
using ::testing::Key;
using ::testing::UnorderedElementsAre;

TEST(CallTable, CoversTheProtocol) {
  const Descriptor& call = *v1::Call::descriptor();
  std::map<std::string, const Descriptor*> requests_of_methods;
  for (const char* name : {"CoordinatorService", "QueueService", "TeamService"}) {
    const auto& service =
        *call.file()->pool()->FindServiceByName(absl::StrCat("towline.v1.", name));
    for (int i = 0; i < service.method_count(); ++i) {
      requests_of_methods[std::string(service.method(i)->name())] = service.method(i)->input_type();
    }
  }

  const auto& requests = *call.FindOneofByName("request");
  EXPECT_EQ(core::AllCalls().size(), requests.field_count());
  for (int i = 0; i < requests.field_count(); ++i) {
    const auto& field = *requests.field(i);
    const core::CallSpec* spec = core::FindCall(static_cast<v1::Call::RequestCase>(field.number()));
    ASSERT_NE(spec, nullptr) << field.name();
    if (spec->method.empty()) continue;
    const auto method = requests_of_methods.extract(std::string(spec->method));
    ASSERT_TRUE(method) << spec->method;
    EXPECT_EQ(method.mapped(), field.message_type()) << spec->method;
  }
  EXPECT_THAT(requests_of_methods, UnorderedElementsAre(Key("Session"), Key("Map"), Key("Launch")));
}

}  // namespace
}  // namespace towline::testing
