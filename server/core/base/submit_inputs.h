#ifndef TOWLINE_SERVER_CORE_BASE_SUBMIT_INPUTS_H_
#define TOWLINE_SERVER_CORE_BASE_SUBMIT_INPUTS_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "absl/strings/string_view.h"
#include "common/pack.h"
#include "server/core/base/hash.h"
#include "server/core/base/page.h"
#include "towline/v1/coordinator.pb.h"

namespace towline::core {

inline int InputCount(const v1::SubmitRequest& request) {
  return request.packed_inputs().sizes_size() + request.inputs_size();
}

// The inputs of a valid Submit as one list. How an input came makes no difference to its hash or
// its page. The request must outlive this.
class SubmitInputs {
 public:
  explicit SubmitInputs(const v1::SubmitRequest& request)
      : pack_(request.packed_inputs()), packets_(request.inputs()), packed_(pack_.sizes_size()) {
    PackReader reader(pack_);
    for (absl::string_view& data : packed_) data = reader.Next();
  }

  int size() const { return packed_count() + packets_.size(); }

  // All of the input but, if it is packed, its data.
  const v1::Packet& packet(int i) const {
    return i < packed_count() ? v1::Packet::default_instance() : packets_[i - packed_count()];
  }

  uint64_t Hash(int i, uint64_t seed) const {
    return i < packed_count() ? core::Hash(packed_[i], seed) : core::Hash(packet(i), seed);
  }

  void AddTo(int i, PageBuilder& page) const {
    i < packed_count() ? page.AddPlain(packed_[i]) : page.AddInput(packet(i));
  }

  // AddTo for as many of `count` inputs from `i` on as are packed and fit. Returns how many.
  size_t AddPackedTo(int i, size_t count, PageBuilder& page) const {
    if (i >= packed_count()) return 0;
    PackReader reader(pack_, i, packed_[i]);
    return page.AddPacked(reader, std::min<size_t>(count, packed_count() - i));
  }

 private:
  int packed_count() const { return static_cast<int>(packed_.size()); }

  const v1::Pack& pack_;
  const google::protobuf::RepeatedPtrField<v1::Packet>& packets_;
  std::vector<absl::string_view> packed_;
};

}  // namespace towline::core

#endif  // TOWLINE_SERVER_CORE_BASE_SUBMIT_INPUTS_H_
