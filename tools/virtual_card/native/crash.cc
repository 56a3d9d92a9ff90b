// Prints the native stack of a thread that crashes. Python's faulthandler shows no such frames, and none during exit.
#include <execinfo.h>
#include <signal.h>
#include <unistd.h>

namespace {
constexpr int kFrames = 24;
constexpr char kHeading[] = "virtual card: the process crashed, and this is the stack of that thread:\n";
struct sigaction earlier;
char spare_stack[1 << 16];

void report(int number) {
  void *frames[kFrames];
  if (write(STDERR_FILENO, kHeading, sizeof kHeading - 1) > 0)
    backtrace_symbols_fd(frames, backtrace(frames, kFrames), STDERR_FILENO);
  sigaction(number, &earlier, nullptr);
  raise(number);
}

__attribute__((constructor)) void install() {
  void *frame;
  backtrace(&frame, 1);  // its first call loads a library, which a handler must not do
  stack_t stack = {spare_stack, 0, sizeof spare_stack};  // for a stack that has overflowed
  sigaltstack(&stack, nullptr);
  struct sigaction action = {};
  action.sa_handler = report;
  action.sa_flags = SA_ONSTACK;
  sigaction(SIGSEGV, &action, &earlier);
}
}  // namespace
