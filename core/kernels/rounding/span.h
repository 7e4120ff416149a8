// The entry point of span.cpp, which is compiled apart. KernelSet says what it does.
#pragma once

#include <cstdint>

namespace nybble {
struct RoundingGrid;
struct RoundingSpan;
}  // namespace nybble

namespace nybble::NYBBLE_ISA {

void round_span(const RoundingGrid& grid, const RoundingSpan& span, uint8_t* scratch);

}  // namespace nybble::NYBBLE_ISA
