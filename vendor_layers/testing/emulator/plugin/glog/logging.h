// Paddle 3.2.2's allocator.h includes glog, which its wheel lacks, for one message that we never log.
#pragma once

#include <iostream>

#define VLOG(level) \
  if (false) std::cerr
