#include "common/pack.h"

#include <numeric>

namespace towline {

// Not inline: where GCC knows that the data is small, it copies with a slow `rep movs`.
void AddToPack(absl::string_view data, v1::Pack& pack) {
  pack.mutable_data()->append(data.data(), data.size());
  pack.add_sizes(static_cast<uint32_t>(data.size()));
}

bool SizesAddUp(const v1::Pack& pack) {
  return std::accumulate(pack.sizes().begin(), pack.sizes().end(), uint64_t{0}) ==
         pack.data().size();
}

}  // namespace towline
