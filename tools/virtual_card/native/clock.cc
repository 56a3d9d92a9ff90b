// With --timed, kernels and copies take time on their streams, and waits last until that has passed. Nothing is
// computed then, so that the host, and not PyTorch, decides when the card runs out of work.
#include <algorithm>
#include <chrono>
#include <map>
#include <thread>

#include "card.h"

namespace card {
namespace {
using Clock = std::chrono::steady_clock;
constexpr double kLaunchSeconds = 5e-6, kLinkBytesPerSecond = 20e9;

std::mutex clock_lock;
auto &done_at = immortal<std::map<const void *, Clock::time_point>>();  // of each stream and each event
double busy_seconds = 0;

void add(const void *stream, double seconds) {
  auto length = std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(seconds));
  done_at[stream] = std::max(done_at[stream], Clock::now()) + length;
}

double kernel_bytes_per_second() {
  static const double rate = 1e9 * std::stod(setting("TIMED"));
  return rate;
}

Clock::time_point end_of(const void *handle) {
  Lock lock(clock_lock);
  return done_at[handle];
}
}  // namespace

bool is_timed() { return kernel_bytes_per_second() > 0; }

int take_kernel_time(const void *stream, size_t bytes) {
  Lock lock(clock_lock);
  double seconds = std::max(bytes / kernel_bytes_per_second(), kLaunchSeconds);
  add(stream, seconds);
  busy_seconds += seconds;
  return 0;
}

void take_link_time(const void *stream, size_t bytes) {
  Lock lock(clock_lock);
  add(stream, bytes / kLinkBytesPerSecond);
}

bool is_done(const void *handle) { return end_of(handle) <= Clock::now(); }
void wait_for(const void *handle) { std::this_thread::sleep_until(end_of(handle)); }

void wait_for_all() {
  Clock::time_point last;
  {
    Lock lock(clock_lock);
    for (auto [handle, end] : done_at) last = std::max(last, end);
  }
  std::this_thread::sleep_until(last);
}

API int aclrtRecordEvent(void *event, void *stream) {
  Lock lock(clock_lock);
  done_at[event] = done_at[stream];
  return 0;
}

API int aclrtStreamWaitEvent(void *stream, void *event) {
  Lock lock(clock_lock);
  done_at[stream] = std::max(done_at[stream], done_at[event]);
  return 0;
}

// For a benchmark in the same process.
API double virtual_card_busy_seconds() {
  Lock lock(clock_lock);
  return busy_seconds;
}
}  // namespace card
