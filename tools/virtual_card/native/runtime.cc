// Devices, streams, events and callbacks. Values are there before a call returns, and only a timed card makes waits last.
#include <atomic>
#include <condition_variable>
#include <cstdlib>
#include <deque>
#include <thread>

#include "card.h"

namespace card {
namespace {
constexpr int kInternalError = 500000;
constexpr int kReportTimeout = 107012, kQueueEmpty = 207013;
constexpr int kRunsOnHost = 1, kEventPending = 0, kEventRecorded = 1, kStreamComplete = 0, kStreamBusy = 1, kDeterministic = 0;

std::mutex error_lock, callback_lock;
string &last_error = immortal<string>();
std::atomic<int> device{0};

struct Callback {
  void (*function)(void *);
  void *argument;
};
auto &callbacks = immortal<std::deque<Callback>>();
auto &callback_added = immortal<std::condition_variable>();

int new_handle(void **handle) {
  static std::atomic<uintptr_t> last{0};
  *handle = reinterpret_cast<void *>(last += 16);
  return 0;
}

int trace(const char *event) {
  if (!setting("TRACE").empty()) fprintf(stderr, "virtual card: %s\n", event);
  return 0;
}

template <class T>
int give(T *result, T value) {
  *result = value;
  return 0;
}
}  // namespace

string setting(const char *name) {
  const char *value = getenv(("VIRTUAL_CARD_" + string(name)).c_str());
  if (!value) {
    fprintf(stderr, "virtual card: VIRTUAL_CARD_%s is not set. Start the command with tools/virtual_card.\n", name);
    _Exit(2);
  }
  return value;
}

int fail(const string &message) {
  Lock lock(error_lock);
  last_error = "virtual card: " + message;
  fprintf(stderr, "%s\n", last_error.c_str());
  return kInternalError;
}

int current_device() { return device; }

API int virtual_card_lacks(const char *function) { return fail(function + string(" is not implemented.")); }

API const char *aclGetRecentErrMsg() {
  Lock lock(error_lock);
  thread_local string copy;
  return (copy = last_error).c_str();
}

API const char *aclrtGetSocName() {
  static const string *name = new string(setting("CHIP"));
  return name->c_str();
}

API int aclrtGetDeviceCount(uint32_t *count) { return give<uint32_t>(count, std::stoi(setting("COUNT"))); }

API int aclrtSetDevice(int number) {
  if (number < 0 || number >= std::stoi(setting("COUNT")))
    return fail("There is no card " + json(number) + ", with --cards " + setting("COUNT") + ".");
  device = number;
  return 0;
}

API int aclrtGetDevice(int *number) { return give<int>(number, device); }
API int aclrtGetRunMode(int *mode) { return give(mode, kRunsOnHost); }
API int aclrtCreateContext(void **context) { return new_handle(context); }
API int aclrtGetCurrentContext(void **context) { return give<void *>(context, &device); }
API int aclrtCreateStream(void **stream) { return new_handle(stream); }
API int aclrtCreateStreamWithConfig(void **stream) { return new_handle(stream); }
// Waits show in the trace, so that a test can see where the host would hold up a card.
API int aclrtSynchronizeStream(void *stream) {
  wait_for(stream);
  return trace(("wait for stream " + json(reinterpret_cast<uintptr_t>(stream) / 16)).c_str());
}
API int aclrtSynchronizeStreamWithTimeout(void *stream) { return aclrtSynchronizeStream(stream); }
API int aclrtSynchronizeDeviceWithTimeout() {
  wait_for_all();
  return trace("wait for the card");
}
API int aclrtSynchronizeEvent(void *event) {
  wait_for(event);
  return trace("wait for an event");
}
API int aclrtStreamQuery(void *stream, int *status) { return give(status, is_done(stream) ? kStreamComplete : kStreamBusy); }
API int aclrtCreateEventWithFlag(void **event) { return new_handle(event); }
API int aclrtCreateEventExWithFlag(void **event) { return new_handle(event); }
API int aclrtQueryEventStatus(void *event, int *status) { return give(status, is_done(event) ? kEventRecorded : kEventPending); }
API void *aclrtAllocatorCreateDesc() { return &device; }

// Every kernel and collective here is deterministic, so these switches only show in the trace.
API int aclrtCtxSetSysParamOpt(int option, int64_t value) {
  return option == kDeterministic && value ? trace("deterministic kernels") : 0;
}

API int HcclSetConfig(int option, int32_t value) {
  return option == kDeterministic && value ? trace("deterministic collectives") : 0;
}

API int aclrtSetDeviceSatMode(int mode) {
  constexpr int kSaturation = 0;
  return mode == kSaturation ? fail("Saturation mode is not implemented; overflow gives infinities here.") : 0;
}

// MindSpore's threads wait here for what a graph prints or summarises on the card. No kernel here sends anything.
API void *acltdtCreateChannelWithCapacity() { return &device; }
API void *acltdtCreateDataset() { return &device; }
API int acltdtQueryChannelSize(void *, size_t *size) { return give<size_t>(size, 0); }

API int acltdtReceiveTensor() {
  std::this_thread::sleep_for(std::chrono::milliseconds(100));
  return kQueueEmpty;
}

API int aclrtLaunchCallback(void (*function)(void *), void *argument) {
  Lock lock(callback_lock);
  callbacks.push_back({function, argument});
  callback_added.notify_one();
  return 0;
}

API int aclrtProcessReport(int milliseconds) {
  std::unique_lock<std::mutex> lock(callback_lock);
  auto patience = std::chrono::milliseconds(milliseconds < 0 ? 100 : milliseconds);
  if (!callback_added.wait_for(lock, patience, [] { return !callbacks.empty(); })) return kReportTimeout;
  Callback next = callbacks.front();
  callbacks.pop_front();
  lock.unlock();
  next.function(next.argument);
  return 0;
}
}  // namespace card
