#include "runtime/kv_pages.h"

#include <algorithm>
#include <cstring>

#include "runtime/require.h"

namespace nybble {

// Pages are cut from slabs so that they lie on huge pages. An untouched part takes no RAM.
constexpr size_t kSlabBytes = size_t{32} << 20;

KVPages::KVPages(std::span<const KVSlot> slots, KVType type) {
  for (const KVSlot& slot : slots) {
    heads_.push_back(shape_head(type, slot.head_size));
    slot_offsets_.push_back(page_bytes_);
    page_bytes_ += slot.n_kv_heads * heads_.back().n_bytes;
  }
  page_bytes_ = std::max<size_t>(page_bytes_, kLineBytes);
  pages_per_slab_ = std::max<size_t>(1, kSlabBytes / page_bytes_);
}

int KVPages::allocate() {
  if (free_pages_.empty()) {
    if (allocated_.size() == slabs_.size() * pages_per_slab_) {
      slabs_.emplace_back(pages_per_slab_ * page_bytes_);
    }
    allocated_.push_back(true);
    return int(allocated_.size()) - 1;
  }
  const int page = free_pages_.back();
  free_pages_.pop_back();
  allocated_[page] = true;
  return page;
}

void KVPages::free(int page) {
  data(page);
  free_pages_.push_back(page);
  allocated_[page] = false;
}

void KVPages::copy(int source, int target) {
  std::memmove(data(target), data(source), page_bytes_);
}

uint8_t* KVPages::data(int page) const {
  require(size_t(page) < allocated_.size() && allocated_[page], "the page is not allocated");
  return slabs_[page / pages_per_slab_].as() + page % pages_per_slab_ * page_bytes_;
}

}  // namespace nybble
