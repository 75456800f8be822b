// The unit of storage, which the core writes and a store keeps without looking inside.

#ifndef TOWLINE_SERVER_CORE_ROW_H_
#define TOWLINE_SERVER_CORE_ROW_H_

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace towline::core {

// Below 2^63, and never used again once its row is erased.
using RowId = uint64_t;

struct Row {
  RowId id = 0;

  // The group, topic, team or queue that the row belongs to, or 0.
  uint64_t owner = 0;

  // An encoded records::Record. All of these are read at every start.
  std::string record;

  // Inputs, results, events or items, or null. Read only when they are needed.
  std::shared_ptr<const std::string> page;

  // Asks that the bytes of `record` leave the store's files with the commit that erases the row.
  // Such a row has no page and is never replaced. The store remembers which rows are secret.
  bool secret = false;
};

// Applied wholly or not at all: first `puts`, in order, each replacing the row of its id; then
// `erases`, which may name rows that are not there.
struct Transaction {
  std::vector<Row> puts;
  std::vector<RowId> erases;
};

}  // namespace towline::core

#endif  // TOWLINE_SERVER_CORE_ROW_H_
