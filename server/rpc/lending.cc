#include "server/rpc/lending.h"

#include <grpcpp/support/slice.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <tuple>
#include <utility>
#include <vector>

#include "common/limits.h"
#include "google/protobuf/io/coded_stream.h"
#include "google/protobuf/io/zero_copy_stream.h"

namespace towline {
namespace {

using Lender = std::shared_ptr<const google::protobuf::MessageLite>;

// Protobuf offers a string that does not fit in the rest of the block, and copies all else there.
class SliceStream final : public google::protobuf::io::ZeroCopyOutputStream {
 public:
  explicit SliceStream(Lender lender) : lender_(std::move(lender)) {}

  bool Next(void** data, int* size) override {
    CutBlock();
    *data = block_.data();
    *size = filled_ = static_cast<int>(block_.size());
    byte_count_ += filled_;
    return true;
  }

  void BackUp(int count) override {
    filled_ -= count;
    byte_count_ -= count;
  }

  int64_t ByteCount() const override { return byte_count_; }
  bool AllowsAliasing() const override { return true; }

  bool WriteAliasedRaw(const void* data, int size) override {
    CutBlock();
    if (std::cmp_less(size, block_.size())) {
      slices_.emplace_back(data, size);  // A loan would keep the whole message in memory.
    } else {
      const auto give_back = [](void* lender) { delete static_cast<Lender*>(lender); };
      slices_.emplace_back(const_cast<void*>(data), size, +give_back, new Lender(lender_));
    }
    byte_count_ += size;
    return true;
  }

  grpc::ByteBuffer Finish() && {
    CutBlock();
    return {slices_.data(), slices_.size()};
  }

 private:
  void CutBlock() {
    if (filled_ > 0) slices_.emplace_back(block_.data(), std::exchange(filled_, 0));
  }

  const Lender lender_;
  std::array<char, 16 * kKiB> block_;
  int filled_ = 0;
  int64_t byte_count_ = 0;
  std::vector<grpc::Slice> slices_;
};

}  // namespace

grpc::ByteBuffer EncodeLending(const Lender& message) {
  SliceStream slices(message);
  {
    google::protobuf::io::CodedOutputStream coded(&slices);
    coded.EnableAliasing(true);
    std::ignore = message->SerializeToCodedStream(&coded);
  }
  return std::move(slices).Finish();
}

}  // namespace towline
