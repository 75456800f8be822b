#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "common/program.h"

int main(int argc, char** argv) {
  towline::InitProgram(argv[0]);
  testing::InitGoogleMock(&argc, argv);
  return RUN_ALL_TESTS();
}
