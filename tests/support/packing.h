// Turns messages into their packed form and back, so that a test can think in one form and have the
// code under test see the other.

#ifndef TOWLINE_TESTS_SUPPORT_PACKING_H_
#define TOWLINE_TESTS_SUPPORT_PACKING_H_

#include "towline/v1/coordinator.pb.h"
#include "towline/v1/worker.pb.h"

namespace towline::testing {

// These pack all that can be, from the front, of a message that has nothing packed.
void Pack(v1::SubmitRequest& request);
void Pack(v1::WorkRequest& request);
void Pack(v1::Batch& batch);

// These need packs that are valid.
void Unpack(v1::WaitAllResponse& response);
void Unpack(v1::WorkRequest& request);
void Unpack(v1::Batch& batch);

}  // namespace towline::testing

#endif  // TOWLINE_TESTS_SUPPORT_PACKING_H_
