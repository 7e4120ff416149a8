#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <optional>
#include <thread>

#include "formats/encoding.h"
#include "runtime/expert_slots.h"
#include "runtime/read_queue.h"
#include "runtime/workspace.h"

namespace nybble {

struct StoredExpert {
  struct Part {
    Matrix matrix;                 // without its data
    const EncodingInfo* encoding;  // null if the expert needs converting
    std::span<const float> energies;
  };

  std::vector<Part> parts;        // any gate, then up and down, as they lie in a slot
  std::vector<FileRange> ranges;  // each part's rows or, if it needs converting, all that is read
};

// The next layer's router mostly chooses the same experts from this layer's input as from its own.
// So the disk can read them while the operations between the two run. This changes no result.
struct Lookahead {
  int source;  // the buffer that this layer's router reads
  Projection router;
  std::vector<float> bias;          // of the scores, or empty
  std::vector<float> sigmoid_bias;  // as in SigmoidRouting, or empty
  int first_stored;
};

// Holds the routed experts of a model, and packs each from its file when it is first needed.
//
// An unbounded store reads through the system's file cache, on the threads that pack, and lets go
// of the files once it is full. A bounded one evicts, and has a ReadQueue read ahead.
class ExpertStore {
 public:
  // Fills a part of an expert whose rows do not lie in the file as `repack` takes them. It is
  // called on the thread of a step or of `fill`, may use the pool, and may throw.
  using Convert = std::function<void(int expert, int part, const Matrix&)>;
  struct Bounds {
    size_t n_bytes;
    int n_buffers;  // This many experts may be on their way from the disk.
  };
  struct Counts {  // These cover all steps so far. A step uses an expert once for all its tokens.
    std::atomic<uint64_t> n_hits = 0;
    std::atomic<uint64_t> n_misses = 0;
    std::atomic<uint64_t> n_read_bytes = 0;
  };
  class Fetch;

  ExpertStore(const KernelSet& kernels, ThreadPool& pool, std::vector<StoredExpert> experts,
              Convert convert, std::optional<Bounds> bounds);
  ~ExpertStore();

  // Whether the store's experts from `op.first_stored` on have the operation's matrices.
  bool holds(const Experts& op) const;
  // For the operation whose experts start at `first_stored`.
  void add_lookahead(int first_stored, Lookahead lookahead);
  const Counts& counts() const { return counts_; }

  // Any thread may call this, and it never waits. While a Fetch lasts, it takes effect later.
  void set_limit(size_t n_bytes);
  // Packs up to `n_experts` absent ones, without evicting any. False if there was none to pack.
  bool fill(int n_experts);
  // Makes these experts present one after another, as a step would.
  void fetch(std::span<const int> experts);
  bool is_bounded() const { return n_buffers_ > 0; }
  // Makes an expert present, and lends its packed matrices. They last if the store is unbounded.
  void lend(int expert, const std::function<void(std::span<const uint8_t>)>& use);
  // As ThreadPool's.
  void restart_if_forked();

 private:
  struct Guess {
    int expert;
    int buffer;
  };

  bool try_lock();
  void unlock() { holder_ = std::thread::id(); }
  // `sources` has each expert's buffer, or is empty. Returns false if it was stopped.
  bool pack(std::span<const int> experts, std::span<const uint8_t* const> sources, StopCheck& stop);

  const KernelSet& kernels_;
  ThreadPool& pool_;
  std::vector<StoredExpert> experts_;
  Convert convert_;
  ExpertSlots slots_;
  int n_buffers_ = 0;  // 0 if it is unbounded
  size_t buffer_bytes_ = 0;
  std::unique_ptr<ReadQueue> queue_;
  std::vector<std::vector<uint8_t>> thread_rows_;
  std::vector<int> hits_, misses_, wave_;  // A Fetch keeps its lists here, to allocate nothing.
  std::map<int, Lookahead> lookaheads_;
  std::vector<Guess> guesses_;  // that the last Fetch has left in the buffers
  Counts counts_;
  int next_to_fill_ = 0;
  size_t limit_bytes_;
  std::atomic<size_t> wanted_limit_bytes_;
  std::atomic<std::thread::id> holder_;  // Only this thread may use the slots.
  int64_t process_id_;
};

// Hands out some experts in waves: first those that are present, then the others as they arrive.
// It has the store to itself. Its methods throw FileError, and whatever Convert throws.
class ExpertStore::Fetch {
 public:
  // The experts that an operation's rows have chosen. `starts` is as in ExpertsJob.
  Fetch(const Experts& op, std::span<const int> starts, int n_rows, StopCheck& stop);
  ~Fetch();
  Fetch(const Fetch&) = delete;

  // The next of the operation's experts below `end`, with their matrices pointed at their data,
  // which lasts until the next call. Empty when there are no more, or when the step is stopped.
  std::span<const int> next(int end);

  // Null unless the caller should run this router and pass its scores to `guess`.
  const Lookahead* lookahead() const { return lookahead_; }
  void guess(const float* scores);

 private:
  friend ExpertStore;
  Fetch(ExpertStore& store, StopCheck& stop);
  void want(int expert) { (store_.slots_.is_present(expert) ? hits_ : misses_).push_back(expert); }
  void start();
  void adopt_guesses();
  void read_ahead();
  int buffer_at(size_t place) const { return buffers_[place % buffers_.size()]; }
  void count_read(int expert);
  bool wait_for(int buffer);
  bool pack_arrivals(int end);
  std::span<const int> next_in_store(int end);

  ExpertStore& store_;
  StopCheck& stop_;
  std::vector<int>&hits_, &misses_, &wave_;
  const Experts* op_ = nullptr;
  const Lookahead* lookahead_ = nullptr;
  bool is_lone_token_ = false;
  std::vector<int> chosen_;
  std::vector<int> guessed_;  // These are read after the misses, the likeliest first.
  std::vector<int> buffers_;  // in the order in which the reads take them
  bool is_locked_ = false;
  size_t n_hits_given_ = 0, n_packed_ = 0, n_started_ = 0;
};

}  // namespace nybble
