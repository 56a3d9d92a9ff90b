// Starts worker.py and sends it one request at a time. A process of its own keeps PyTorch clear of MindSpore's
// threads and of the interpreter lock, which the caller may hold.
#include <spawn.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <map>

#include "card.h"

namespace card {
namespace {
constexpr int kMemoryDescriptor = 200;
std::mutex link_lock;

// Returns our end of the socket, which is the worker's standard input. The worker ends when that closes.
int start_worker() {
  int ends[2];
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends)) return -1;
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, ends[1], 0);
  posix_spawn_file_actions_adddup2(&actions, memory_file(), kMemoryDescriptor);
  // Its own process group keeps a terminal's Ctrl-C away, since the rank may still need it to save.
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
  string python = setting("PYTHON"), program = setting("WORKER"), descriptor = std::to_string(kMemoryDescriptor);
  string number = std::to_string(current_device());
  char *command[] = {python.data(), program.data(), descriptor.data(), number.data(), nullptr};
  pid_t child;
  posix_spawn(&child, command[0], &actions, &attributes, command, environ);
  close(ends[1]);
  return ends[0];
}

bool send_line(int worker, const string &line) {
  for (size_t done = 0; done < line.size();) {
    ssize_t sent = send(worker, line.data() + done, line.size() - done, MSG_NOSIGNAL);
    if (sent < 0 && errno != EINTR) return false;
    if (sent > 0) done += sent;
  }
  return true;
}

bool receive_line(int worker, string *line) {
  while (line->empty() || line->back() != '\n') {
    char block[4096];
    ssize_t count = recv(worker, block, sizeof block, 0);
    if (count == 0 || (count < 0 && errno != EINTR)) return false;
    if (count > 0) line->append(block, count);
  }
  line->pop_back();
  return true;
}
}  // namespace

// A reply is "=" and the answer, or "!" and the reason for a refusal.
int ask(const string &function, const std::vector<string> &arguments, string *answer) {
  Lock lock(link_lock);
  static const int worker = start_worker();
  string reply;
  if (!send_line(worker, json_list({json(function.c_str()), json_list(arguments)}) + "\n") ||
      !receive_line(worker, &reply))
    return fail("The process that computes the kernels has ended.");
  if (reply[0] != '=') return fail(reply.substr(1));
  if (answer) *answer = reply.substr(1);
  return 0;
}

size_t type_width(int type) {
  static const auto *widths = new std::map<int, size_t>{{0, 4},  {1, 2},  {2, 1},  {3, 4},   {4, 1},
                                                        {6, 2},  {7, 2},  {8, 4},  {9, 8},   {10, 8},
                                                        {11, 8}, {12, 1}, {16, 8}, {17, 16}, {27, 2}};
  return widths->count(type) ? widths->at(type) : 0;
}

// Undefined, NCHW, ND, NCDHW and NCL: the layouts in which the axes lie as the shape lists them.
bool is_plain_format(int format) { return format == -1 || format == 0 || format == 2 || format == 30 || format == 47; }

string json(const char *text) {
  if (!text) return "null";
  string quoted = "\"";
  for (; *text; text++) {
    if (*text == '"' || *text == '\\') quoted += '\\';
    quoted += *text;
  }
  return quoted + '"';
}

string json_bytes(const void *data, size_t size) {
  string digits;
  for (size_t i = 0; i < size; i++)
    for (int shift : {4, 0}) digits += "0123456789abcdef"[static_cast<const uint8_t *>(data)[i] >> shift & 15];
  return json(digits.c_str());
}

string json_list(const std::vector<string> &items) {
  string text = "[";
  for (size_t i = 0; i < items.size(); i++) text += (i ? "," : "") + items[i];
  return text + "]";
}
}  // namespace card
