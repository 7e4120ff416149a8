#pragma once

#include <span>
#include <vector>

#include "runtime/memory.h"
#include "runtime/program.h"

namespace nybble {

// Pages of kPageTokens positions, each with every slot's keys and values. Which sequence owns which
// page is the engine's business.
class KVPages {
 public:
  KVPages(std::span<const KVSlot> slots, KVType type);

  size_t page_bytes() const { return page_bytes_; }
  const HeadLayout& head(int slot) const { return heads_[slot]; }
  size_t head_offset(int slot, int kv_head) const {
    return slot_offsets_[slot] + kv_head * heads_[slot].n_bytes;
  }

  int allocate();
  void free(int page);
  void copy(int source, int target);
  uint8_t* data(int page) const;  // throws unless the page is allocated

 private:
  std::vector<HeadLayout> heads_;
  std::vector<size_t> slot_offsets_;
  size_t page_bytes_ = 0;
  size_t pages_per_slab_;
  std::vector<Memory> slabs_;
  std::vector<bool> allocated_;
  std::vector<int> free_pages_;
};

}  // namespace nybble
