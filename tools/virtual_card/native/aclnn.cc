// The aclnn operators. aclnnXGetWorkspaceSize records the arguments in an executor, and aclnnX runs it. MindSpore
// keeps executors and changes their tensors' addresses, so an address is read at each launch.
//
// One function reads every operator's arguments, led by a signature that the worker takes from the kernel's Python
// annotations. That relies on the x86-64 System V calling convention.
#include <algorithm>
#include <cstring>
#include <map>
#include <memory>

#include "card.h"

namespace card {
namespace {
struct Value {
  enum Kind { kConstant, kTensor, kList } kind;
  string text;                   // a constant's JSON, or what never changes of a tensor's
  std::vector<int64_t> shape{};  // the rest of the fields are a tensor's
  size_t bytes = 0;              // from its address to the end of its last element
  void *address = nullptr;
  std::vector<std::shared_ptr<Value>> items{};

  size_t all_bytes() const {
    size_t sum = bytes;
    for (auto &item : items) sum += item ? item->all_bytes() : 0;
    return sum;
  }

  string to_json() const {
    if (kind == kConstant) return text;
    if (kind == kTensor) return "{" + text + ",\"at\":" + json(memory_offset(address, bytes)) + "}";
    std::vector<string> parts;
    for (auto &item : items) parts.push_back(item ? item->to_json() : "null");
    return json_list(parts);
  }
};

struct Executor {
  string name;
  Value arguments{Value::kList};
  bool repeatable = false;
};

// Passed by value, this lies over the caller's arguments on the stack.
struct StackWords {
  int64_t words[40];
};

std::mutex handle_lock, signature_lock;
auto &handles = immortal<std::map<const void *, std::shared_ptr<Value>>>();
auto &signatures = immortal<std::map<string, string>>();

Value *create(Value value) {
  Lock lock(handle_lock);
  auto shared = std::make_shared<Value>(std::move(value));
  handles[shared.get()] = shared;
  return shared.get();
}

std::shared_ptr<Value> find(const void *handle) {
  Lock lock(handle_lock);
  auto found = handles.find(handle);
  return found == handles.end() ? nullptr : found->second;
}

int destroy(const void *handle) {
  if (auto value = find(handle))
    for (auto &item : value->items) destroy(item.get());
  Lock lock(handle_lock);
  handles.erase(handle);
  return 0;
}

int signature_of(const char *name, string *letters) {
  Lock lock(signature_lock);
  if (!signatures.count(name)) {
    if (int error = ask("signature", {json(name)}, letters)) return error;
    signatures[name] = *letters;
  }
  *letters = signatures[name];
  return 0;
}

// The last two arguments point at zeros in the caller's frame. If they do not, the signature is wrong.
bool is_result_slot(int64_t word) {
  auto here = reinterpret_cast<int64_t>(__builtin_frame_address(0));
  return word > here && word < here + (1 << 20) && word % 8 == 0 && *reinterpret_cast<int64_t *>(word) == 0;
}

// The upper bits of a narrow argument are undefined.
std::shared_ptr<Value> read_argument(char letter, const int64_t **words, const double **reals) {
  auto constant = [](string text) { return std::make_shared<Value>(Value{Value::kConstant, text}); };
  if (letter == 'd') return constant(json(*(*reals)++));
  if (letter == 'f') {
    float single;
    memcpy(&single, (*reals)++, sizeof single);
    return constant(json(single));
  }
  int64_t word = *(*words)++;
  if (letter == 'l') return constant(json(word));
  if (letter == 'i') return constant(json(static_cast<int32_t>(word)));
  if (letter == 'c') return constant(json(static_cast<int8_t>(word)));
  if (letter == 'b') return constant(json(static_cast<int8_t>(word) != 0));
  if (letter == 's') return constant(json(reinterpret_cast<const char *>(word)));
  return word ? find(reinterpret_cast<void *>(word)) : constant("null");
}

int record(const char *name, std::vector<int64_t> words, const double *reals, const StackWords &stack) {
  string letters;
  if (int error = signature_of(name, &letters)) return error;
  words.insert(words.end(), std::begin(stack.words), std::end(stack.words));
  auto executor = std::make_unique<Executor>(Executor{name});
  auto &arguments = executor->arguments.items;
  const int64_t *next = words.data();
  for (char letter : letters) arguments.push_back(read_argument(letter, &next, &reals));
  if (std::count(arguments.begin(), arguments.end(), nullptr) || !is_result_slot(next[0]) || !is_result_slot(next[1]))
    return fail(name + string(" was called with other arguments than its kernel declares."));
  *reinterpret_cast<Executor **>(next[1]) = executor.release();  // the workspace's size stays 0
  return 0;
}

int launch(Executor *executor, void *stream) {
  int status = is_timed() ? take_kernel_time(stream, executor->arguments.all_bytes())
                          : ask("aclnn", {json(executor->name.c_str()), executor->arguments.to_json()});
  if (!executor->repeatable) delete executor;
  return status;
}
}  // namespace

API Value *aclCreateTensor(const int64_t *shape, size_t rank, int type, const int64_t *strides, int64_t offset,
                           int format, const int64_t *, size_t, void *address) {
  int64_t last = offset;
  for (size_t axis = 0; axis < rank; axis++) last += (shape[axis] - 1) * strides[axis];
  string text = "\"type\":" + json(type) + ",\"shape\":" + json(shape, rank) + ",\"strides\":" + json(strides, rank) +
                ",\"offset\":" + json(offset) + ",\"plain\":" + json(is_plain_format(format));
  return create({Value::kTensor, text, {shape, shape + rank}, (last + 1) * type_width(type), address});
}

API Value *aclCreateScalar(void *value, int type) {
  return create({Value::kConstant, "{\"type\":" + json(type) + ",\"bytes\":" + json_bytes(value, type_width(type)) + "}"});
}

API Value *aclCreateIntArray(const int64_t *values, size_t count) { return create({Value::kConstant, json(values, count)}); }
API Value *aclCreateFloatArray(const float *values, size_t count) { return create({Value::kConstant, json(values, count)}); }
API Value *aclCreateBoolArray(const bool *values, size_t count) { return create({Value::kConstant, json(values, count)}); }

API Value *aclCreateTensorList(Value **tensors, size_t count) {
  Value list{Value::kList};
  for (size_t i = 0; i < count; i++) list.items.push_back(find(tensors[i]));
  return create(list);
}

API int aclDestroyTensor(void *handle) { return destroy(handle); }
API int aclDestroyScalar(void *handle) { return destroy(handle); }
API int aclDestroyIntArray(void *handle) { return destroy(handle); }
API int aclDestroyFloatArray(void *handle) { return destroy(handle); }
API int aclDestroyBoolArray(void *handle) { return destroy(handle); }
API int aclDestroyTensorList(void *handle) { return destroy(handle); }

API int aclGetViewShape(Value *tensor, int64_t **shape, uint64_t *rank) {
  *rank = tensor->shape.size();
  *shape = new int64_t[*rank];
  std::copy(tensor->shape.begin(), tensor->shape.end(), *shape);
  return 0;
}

API int aclSetAclOpExecutorRepeatable(Executor *executor) {
  executor->repeatable = true;
  return 0;
}

API int aclDestroyAclOpExecutor(Executor *executor) {
  delete executor;
  return 0;
}

API int aclSetTensorAddr(Executor *, size_t, Value *tensor, void *address) {
  if (tensor) tensor->address = address;
  return 0;
}

API int aclSetDynamicTensorAddr(Executor *executor, size_t, size_t index, Value *list, void *address) {
  return aclSetTensorAddr(executor, 0, list->items.at(index).get(), address);
}

// The first six integers and eight reals arrive in registers. One function takes them all, to keep the library small.
__attribute__((noinline)) static int enter(int64_t a, int64_t b, int64_t c, int64_t d, int64_t e, int64_t f,
                                           const double *reals, const StackWords &stack, const char *name) {
  return record(name, {a, b, c, d, e, f}, reals, stack);
}

#define ACLNN(name)                                                                                                \
  API int name##GetWorkspaceSize(int64_t a, int64_t b, int64_t c, int64_t d, int64_t e, int64_t f, double r0,      \
                                 double r1, double r2, double r3, double r4, double r5, double r6, double r7,      \
                                 StackWords stack) {                                                               \
    const double reals[] = {r0, r1, r2, r3, r4, r5, r6, r7};                                                       \
    return enter(a, b, c, d, e, f, reals, stack, #name);                                                           \
  }                                                                                                                \
  API int name(void *, uint64_t, Executor *executor, void *stream) { return launch(executor, stream); }

#include "operators.inc"
}  // namespace card
