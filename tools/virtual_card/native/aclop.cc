// The older way to launch a kernel: by name, with described buffers and named attributes.
#include <map>

#include "card.h"

namespace card {
namespace {
struct Description {
  int type;
  std::vector<int64_t> shape;
  bool plain;
  bool on_host = false;
  string constant{};
};

struct Buffer {
  void *address;
  size_t size;
};

using Attributes = std::map<string, string>;

size_t bytes_of(const Description &description) {
  size_t bytes = type_width(description.type);
  for (int64_t length : description.shape) bytes *= length;
  return bytes;
}

size_t bytes_of(int count, Description **descriptions) {
  size_t bytes = 0;
  for (int i = 0; i < count; i++) bytes += bytes_of(*descriptions[i]);
  return bytes;
}

string operand(const Description &description, const Buffer &buffer) {
  if (description.type < 0) return "null";  // the place of an optional input
  size_t bytes = bytes_of(description);
  string where = "\"at\":" + json(bytes <= buffer.size ? memory_offset(buffer.address, bytes) : -1);
  if (description.on_host && buffer.address) where = "\"bytes\":" + json_bytes(buffer.address, buffer.size);
  if (!description.constant.empty()) where = "\"bytes\":" + description.constant;
  return "{\"type\":" + json(description.type) + ",\"plain\":" + json(description.plain) +
         ",\"shape\":" + json(description.shape.data(), description.shape.size()) + "," + where + "}";
}

string operands(int count, Description **descriptions, Buffer **buffers) {
  std::vector<string> parts;
  for (int i = 0; i < count; i++) parts.push_back(operand(*descriptions[i], *buffers[i]));
  return json_list(parts);
}

int set(Attributes *attributes, const char *name, const string &value) {
  (*attributes)[name] = value;
  return 0;
}
}  // namespace

API size_t aclDataTypeSize(int type) { return type_width(type); }

API Description *aclCreateTensorDesc(int type, int rank, const int64_t *shape, int format) {
  return new Description{type, {shape, shape + rank}, is_plain_format(format)};
}

API void aclDestroyTensorDesc(Description *description) { delete description; }
API size_t aclGetTensorDescSize(Description *description) { return bytes_of(*description); }

API int aclSetTensorFormat(Description *description, int format) {
  description->plain &= is_plain_format(format);
  return 0;
}

API int aclSetTensorPlaceMent(Description *description, int placement) {
  description->on_host = placement != 0;
  return 0;
}

API int aclSetTensorConst(Description *description, void *data, size_t size) {
  description->constant = json_bytes(data, size);
  return 0;
}

API Buffer *aclCreateDataBuffer(void *address, size_t size) { return new Buffer{address, size}; }

API int aclUpdateDataBuffer(Buffer *buffer, void *address, size_t size) {
  *buffer = {address, size};
  return 0;
}

API int aclDestroyDataBuffer(Buffer *buffer) {
  delete buffer;
  return 0;
}

API Attributes *aclopCreateAttr() { return new Attributes; }
API void aclopDestroyAttr(Attributes *attributes) { delete attributes; }

#define ATTRIBUTE(Kind, Type)                                                                            \
  API int aclopSetAttr##Kind(Attributes *attributes, const char *name, Type value) {                     \
    return set(attributes, name, json(value));                                                           \
  }                                                                                                      \
  API int aclopSetAttrList##Kind(Attributes *attributes, const char *name, int count, Type *values) {    \
    return set(attributes, name, json(values, count));                                                   \
  }

ATTRIBUTE(Bool, bool)
ATTRIBUTE(Int, int64_t)
ATTRIBUTE(Float, float)
ATTRIBUTE(DataType, int)
ATTRIBUTE(String, const char *)

API int aclopCompileAndExecute(const char *name, int input_count, Description **inputs, Buffer **input_data,
                               int output_count, Description **outputs, Buffer **output_data, Attributes *attributes,
                               int, int, const char *, void *stream) {
  if (is_timed()) return take_kernel_time(stream, bytes_of(input_count, inputs) + bytes_of(output_count, outputs));
  std::vector<string> pairs;
  if (attributes)
    for (auto &[key, value] : *attributes) pairs.push_back(json_list({json(key.c_str()), value}));
  return ask("aclop", {json(name), operands(input_count, inputs, input_data),
                       operands(output_count, outputs, output_data), json_list(pairs)});
}
}  // namespace card
