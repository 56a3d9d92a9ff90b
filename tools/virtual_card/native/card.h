// What the parts of the stand-in library share.
#pragma once

#include <cstdint>
#include <cstdio>
#include <mutex>
#include <string>
#include <type_traits>
#include <vector>

#define API extern "C" __attribute__((visibility("default")))

namespace card {
using std::string;
using Lock = std::lock_guard<std::mutex>;

// MindSpore calls in from its own static destructors, so no global may ever be destroyed.
template <class T>
T &immortal() {
  return *new T;
}

// runtime.cc
string setting(const char *name);
int fail(const string &message);  // prints it, keeps it for aclGetRecentErrMsg, and returns an error code
int current_device();

// clock.cc. A handle is a stream or an event.
bool is_timed();
int take_kernel_time(const void *stream, size_t bytes);
void take_link_time(const void *stream, size_t bytes);
bool is_done(const void *handle);
void wait_for(const void *handle);
void wait_for_all();

// memory.cc
int memory_file();
int64_t memory_offset(const void *address, size_t size);  // -1 unless all of it is allocated on the card

// worker_link.cc. The answer is what the worker's function returned.
int ask(const string &function, const std::vector<string> &arguments, string *answer = nullptr);

// Arguments travel to the worker as JSON.
size_t type_width(int type);
bool is_plain_format(int format);
string json(const char *text);
string json_bytes(const void *data, size_t size);
string json_list(const std::vector<string> &items);

template <class T, class = std::enable_if_t<std::is_arithmetic_v<T>>>
string json(T value) {
  if (std::is_same_v<T, bool>) return value ? "true" : "false";
  if (std::is_integral_v<T>) return std::to_string(value);
  if (value != value) return "NaN";
  if (value - value != 0) return value > 0 ? "Infinity" : "-Infinity";
  char text[32];
  snprintf(text, sizeof text, "%.17e", static_cast<double>(value));
  return text;
}

template <class T>
string json(const T *values, size_t count) {
  std::vector<string> items;
  for (size_t i = 0; i < count; i++) items.push_back(json(values[i]));
  return json_list(items);
}
}  // namespace card
