#include "runtime/expert_store.h"

#include <limits>
#include <utility>

#include "formats/repack.h"
#include "runtime/require.h"

namespace nybble {
namespace {

constexpr size_t kNoLimit = std::numeric_limits<size_t>::max();
// A thread packs about this much of the file at a time, which stays in its L2 cache.
constexpr size_t kPackedRunBytes = size_t{128} << 10;

size_t slot_size(const StoredExpert& expert) {
  size_t n_bytes = 0;
  for (const StoredExpert::Part& part : expert.parts) n_bytes += matrix_bytes(part.matrix);
  return n_bytes;
}

std::vector<size_t> slot_sizes(const std::vector<StoredExpert>& experts) {
  std::vector<size_t> sizes(experts.size());
  std::ranges::transform(experts, sizes.begin(), slot_size);
  return sizes;
}

bool needs_converting(const StoredExpert& expert) { return !expert.parts[0].encoding; }

void check_stored(const StoredExpert& expert) {
  require(!expert.parts.empty(), "an expert has no matrix");
  require(needs_converting(expert) || expert.ranges.size() == expert.parts.size(),
          "each of an expert's matrices needs a range");
  for (size_t i = 0; !needs_converting(expert) && i < expert.parts.size(); ++i) {
    const auto& [matrix, encoding, energies] = expert.parts[i];
    require(encoding && expert.ranges[i].n_bytes == matrix.n_out * row_bytes(*encoding, matrix),
            "a range does not fit its matrix");
  }
  for (const FileRange& range : expert.ranges) {
    require(range.offset + range.n_bytes <= range.file->n_bytes(), "a range is not in its file");
  }
}

struct NeverStopped : StopCheck {
  NeverStopped() { start(never); }
  const std::function<bool()> never = [] { return false; };
};

}  // namespace

ExpertStore::ExpertStore(const KernelSet& kernels, ThreadPool& pool,
                         std::vector<StoredExpert> experts, Convert convert,
                         std::optional<Bounds> bounds)
    : kernels_(kernels),
      pool_(pool),
      experts_(std::move(experts)),
      convert_(std::move(convert)),
      slots_(slot_sizes(experts_), bounds ? bounds->n_bytes : kNoLimit),
      thread_rows_(pool.n_threads()),
      limit_bytes_(bounds ? bounds->n_bytes : kNoLimit),
      wanted_limit_bytes_(limit_bytes_),
      process_id_(os::process_id()) {
  require(!bounds || bounds->n_buffers > 0, "a bounded store needs a buffer");
  if (bounds) n_buffers_ = bounds->n_buffers;
  for (const StoredExpert& expert : experts_) {
    check_stored(expert);
    size_t n_bytes = File::kAlignment;
    for (const FileRange& range : expert.ranges) n_bytes += ReadQueue::room_for(range);
    buffer_bytes_ = std::max(buffer_bytes_, n_bytes);
  }
}

ExpertStore::~ExpertStore() { restart_if_forked(); }

void ExpertStore::restart_if_forked() {
  if (process_id_ == os::process_id()) return;
  static_cast<void>(queue_.release());
  std::construct_at(&guesses_);
  if (holder_ != std::thread::id()) {  // Another thread was changing these, so they are leaked.
    for (std::vector<int>* list : {&hits_, &misses_, &wave_}) std::construct_at(list);
    for (std::vector<uint8_t>& rows : thread_rows_) std::construct_at(&rows);
    slots_.unpin_all();
    unlock();
  }
  process_id_ = os::process_id();
}

bool ExpertStore::holds(const Experts& op) const {
  if (op.first_stored < 0 || op.first_stored + op.ups.size() > experts_.size()) return false;
  for (size_t i = 0; i < op.ups.size(); ++i) {
    const auto& parts = experts_[op.first_stored + i].parts;
    const auto is = [&](size_t part, const Matrix& matrix) {
      return matrix_bytes(parts[part].matrix) == matrix_bytes(matrix);
    };
    const std::optional<Matrix>& gate = op.ups[i].gate;
    const size_t up = gate.has_value();
    if (parts.size() != up + 2 || (gate && !is(0, *gate)) || !is(up, op.ups[i].weight) ||
        !is(up + 1, op.downs[i].weight)) {
      return false;
    }
  }
  return true;
}

void ExpertStore::add_lookahead(int first_stored, Lookahead lookahead) {
  const size_t n = lookahead.router.weight.n_out;
  const auto fits = [&](const std::vector<float>& bias) {
    return bias.empty() || bias.size() == n;
  };
  require(n_buffers_ > 0 && lookahead.first_stored >= 0 &&
              lookahead.first_stored + n <= experts_.size() && fits(lookahead.bias) &&
              fits(lookahead.sigmoid_bias),
          "a lookahead does not fit the store");
  lookaheads_.insert_or_assign(first_stored, std::move(lookahead));
}

bool ExpertStore::try_lock() {
  std::thread::id nobody;
  if (!holder_.compare_exchange_strong(nobody, std::this_thread::get_id())) return false;
  if (const size_t wanted = wanted_limit_bytes_; wanted != limit_bytes_) {
    slots_.set_limit(limit_bytes_ = wanted);
  }
  return true;
}

void ExpertStore::set_limit(size_t n_bytes) {
  require(n_buffers_ > 0, "the store is unbounded");
  wanted_limit_bytes_ = n_bytes;
  if (try_lock()) unlock();
}

bool ExpertStore::fill(int n_experts) {
  if (holder_ == std::this_thread::get_id()) return false;  // A signal handler has called this.
  NeverStopped stop;
  Fetch fetch(*this, stop);
  int next = next_to_fill_;
  for (; next < slots_.n_experts() && int(misses_.size()) < n_experts; ++next) {
    if (!slots_.is_present(next) && slots_.has_vacancy_for(next)) fetch.want(next);
  }
  const bool has_any = !misses_.empty();
  fetch.start();
  while (!fetch.next_in_store(next).empty()) {
  }
  next_to_fill_ = next;
  if (!has_any && n_buffers_ == 0) {
    for (StoredExpert& expert : experts_) expert.ranges.clear();
  }
  return has_any;
}

void ExpertStore::fetch(std::span<const int> experts) {
  NeverStopped stop;
  Fetch fetch(*this, stop);
  for (int last = -1; const int expert : experts) {
    require(last < expert && expert < slots_.n_experts(), "the experts are not in rising order");
    fetch.want(last = expert);
  }
  fetch.start();
  while (!fetch.next_in_store(slots_.n_experts()).empty()) {
  }
}

void ExpertStore::lend(int expert, const std::function<void(std::span<const uint8_t>)>& use) {
  require(expert >= 0 && expert < slots_.n_experts(), "no such expert");
  NeverStopped stop;
  Fetch fetch(*this, stop);
  fetch.want(expert);
  fetch.start();
  fetch.next_in_store(slots_.n_experts());
  use({slots_.data(expert), slot_size(experts_[expert])});
}

bool ExpertStore::pack(std::span<const int> experts, std::span<const uint8_t* const> sources,
                       StopCheck& stop) {
  struct Job {
    Repacker repacker;
    const FileRange& range;
    const uint8_t* rows;  // null if they are yet to be read
    size_t row_bytes;
  };
  struct Run {
    int job;
    int first_row;
    int n_rows;
  };
  std::vector<Job> jobs;
  std::vector<Run> runs;
  for (size_t i = 0; i < experts.size(); ++i) {
    const StoredExpert& expert = experts_[experts[i]];
    const uint8_t* source = sources.empty() ? nullptr : sources[i];
    uint8_t* slot = slots_.data(experts[i]);
    for (size_t part = 0; part < expert.parts.size(); ++part) {
      auto [matrix, encoding, energies] = expert.parts[part];
      matrix.data = std::exchange(slot, slot + matrix_bytes(matrix));
      if (needs_converting(expert)) {
        stop.poll(StopCheck::Clock::now());
        if (stop.stopped()) return false;
        convert_(experts[i], int(part), matrix);
        for (const FileRange& range : expert.ranges) range.file->check_unchanged();
        continue;
      }
      const FileRange& range = expert.ranges[part];
      const size_t n_bytes = row_bytes(*encoding, matrix);
      const int n_run =
          kStripRows * int(std::max<size_t>(1, kPackedRunBytes / kStripRows / n_bytes));
      for (int row = 0; row < matrix.n_out; row += n_run) {
        runs.push_back({int(jobs.size()), row, std::min(n_run, matrix.n_out - row)});
      }
      jobs.push_back({Repacker(kernels_, *encoding, matrix, energies), range,
                      source ? source + ReadQueue::lead_of(range) : nullptr, n_bytes});
      if (source) source += ReadQueue::room_for(range);
    }
  }

  std::exception_ptr error;
  std::atomic<bool> has_failed = false;
  pool_.run(int(runs.size()), [&](int item, int thread) {
    if (thread == 0) stop.poll(StopCheck::Clock::now());
    if (stop.stopped() || has_failed) return;
    const Job& job = jobs[runs[item].job];
    const size_t offset = runs[item].first_row * job.row_bytes;
    const size_t n_bytes = runs[item].n_rows * job.row_bytes;
    try {
      if (!job.rows) {
        std::vector<uint8_t>& rows = thread_rows_[thread];
        if (rows.size() < n_bytes) rows.resize(n_bytes);
        job.range.file->read(job.range.offset + offset, n_bytes, rows.data());
      }
      const uint8_t* rows = job.rows ? job.rows + offset : thread_rows_[thread].data();
      if (!job.repacker.fill({rows, n_bytes}, runs[item].first_row)) {
        throw FileError(job.range.file->name() +
                        " has an expert with a weight or scale that is NaN, infinite or above "
                        "65504. The checkpoint looks damaged; download it again.");
      }
    } catch (const std::exception&) {
      if (!has_failed.exchange(true)) error = std::current_exception();
    }
  });
  if (error) std::rethrow_exception(error);
  return !stop.stopped();
}

}  // namespace nybble
