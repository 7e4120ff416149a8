#pragma once

#include <stdexcept>

namespace nybble {

// Guards the core's entry points against our own bugs. Users' input is checked before, in Python.
inline void require(bool condition, const char* problem) {
  if (!condition) throw std::invalid_argument(problem);
}

}  // namespace nybble
