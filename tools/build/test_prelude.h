// What tests include beyond prelude.h.

#include <gmock/gmock.h>
#include <gtest/gtest.h>
