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

// The inputs of a valid Submit or Retry as one list. How an input came makes no difference to its
// hash or its page. The request must outlive this.
class SubmitInputs {
 public:
  explicit SubmitInputs(const v1::SubmitRequest& request)
      : pack_(request.packed_inputs()), packets_(request.inputs()), packed_(pack_.sizes_size()) {
    if (!pack_.type().empty()) common_.set_type(pack_.type());
    PackReader reader(pack_);
    for (absl::string_view& data : packed_) data = reader.Next();
  }

  explicit SubmitInputs(const v1::RetryRequest& request)
      : pack_(v1::Pack::default_instance()), packets_(request.inputs()) {}

  int size() const { return packed_count() + packets_.size(); }

  // All of the input but, if it is packed, its data.
  const v1::Packet& packet(int i) const {
    return i < packed_count() ? common_ : packets_[i - packed_count()];
  }

  uint64_t Hash(int i, uint64_t seed) const {
    if (i >= packed_count()) return core::Hash(packet(i), seed);
    return pack_.type().empty() ? core::Hash(packed_[i], seed)
                                : core::Hash(packed_[i], common_, seed);
  }

  // Call it in the order of the list, so that a page gets the type of the packed inputs.
  void AddTo(int i, PageBuilder& page) const {
    const v1::Packet& input = packet(i);
    if (IsBare(input) &&
        page.AddBare(i < packed_count() ? packed_[i] : input.data(), input.type())) {
      return;
    }
    page.AddInput(input);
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
  v1::Packet common_;  // What the packed ones have beside their data.
  std::vector<absl::string_view> packed_;
};

}  // namespace towline::core

#endif  // TOWLINE_SERVER_CORE_BASE_SUBMIT_INPUTS_H_
