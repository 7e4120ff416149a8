#pragma once

#include <memory>
#include <new>

#include "runtime/os.h"

namespace nybble {

// Owns zeroed memory that goes straight back to the system when it is freed.
class Memory {
 public:
  Memory() : data_(nullptr, Unmap{0}) {}
  explicit Memory(size_t n_bytes) : data_(os::map_memory(n_bytes), Unmap{n_bytes}) {
    if (!data_) throw std::bad_alloc();
  }

  template <class Value = uint8_t>
  Value* as() const {
    return static_cast<Value*>(data_.get());
  }
  size_t n_bytes() const { return data_.get_deleter().n_bytes; }

 private:
  struct Unmap {
    size_t n_bytes;
    void operator()(void* data) const { os::unmap_memory(data, n_bytes); }
  };
  std::unique_ptr<void, Unmap> data_;
};

}  // namespace nybble
