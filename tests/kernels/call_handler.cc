// Calls one of the library's handlers as XLA would, so that a build for another CPU can run in an emulator.
//
// Usage: call_handler LIBRARY SYMBOL. Without a call on its input, it prints what the symbol returns.
// Each item of a call is a line `KIND NAME TYPE BYTES RANK SIZES...` and then its bytes. A result that is
// named by an input's number shares its memory. The results' bytes go to the output.

#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <deque>
#include <vector>

#include "xla/ffi/api/c_api.h"

struct Item {
  char kind, name[64];
  std::vector<int64_t> sizes;
  std::vector<char> bytes;
  XLA_FFI_Buffer buffer;
  XLA_FFI_Scalar scalar;
  XLA_FFI_Array array;
  XLA_FFI_ByteSpan label;
};

int main(int, char** arguments) {
  void* const symbol = dlsym(dlopen(arguments[1], RTLD_NOW), arguments[2]);
  std::deque<Item> items;
  std::vector<void*> inputs, results, attributes;
  std::vector<XLA_FFI_AttrType> attribute_types;
  std::vector<XLA_FFI_ByteSpan*> names;
  for (int type, count, rank;;) {
    Item& item = items.emplace_back();
    if (scanf(" %c %63s %d %d %d", &item.kind, item.name, &type, &count, &rank) != 5) break;
    item.sizes.resize(rank);
    for (int64_t& size : item.sizes) scanf("%ld", &size);
    item.bytes.resize(count + 1);
    fread(item.bytes.data(), 1, 1, stdin);
    fread(item.bytes.data(), 1, count, stdin);
    item.bytes.pop_back();
    const auto dtype = XLA_FFI_DataType(type);
    item.buffer = {XLA_FFI_Buffer_STRUCT_SIZE, nullptr, dtype, item.bytes.data(), rank, item.sizes.data()};
    if (item.kind == 'r' && item.name[0] != '-') item.buffer.data = items[atoi(item.name)].buffer.data;
    if (item.kind != 'a') {
      (item.kind == 'i' ? inputs : results).push_back(&item.buffer);
      continue;
    }
    item.scalar = {dtype, item.bytes.data()};
    item.array = {dtype, size_t(rank ? item.sizes[0] : 0), item.bytes.data()};
    item.label = {item.name, __builtin_strlen(item.name)};
    attributes.push_back(rank ? static_cast<void*>(&item.array) : &item.scalar);
    attribute_types.push_back(rank ? XLA_FFI_AttrType_ARRAY : XLA_FFI_AttrType_SCALAR);
    names.push_back(&item.label);
  }
  if (results.empty()) return printf("%d", reinterpret_cast<int (*)()>(symbol)()) < 0;

  XLA_FFI_Api api{};
  api.XLA_FFI_Error_Create = [](XLA_FFI_Error_Create_Args* error) -> XLA_FFI_Error* {
    fputs(error->message, stderr);
    exit(1);
  };
  api.XLA_FFI_ThreadPool_NumThreads = [](XLA_FFI_ThreadPool_NumThreads_Args* question) -> XLA_FFI_Error* {
    *question->num_threads = 1;
    return nullptr;
  };
  std::vector<XLA_FFI_ArgType> input_types(inputs.size(), XLA_FFI_ArgType_BUFFER);
  std::vector<XLA_FFI_RetType> result_types(results.size(), XLA_FFI_RetType_BUFFER);
  XLA_FFI_CallFrame frame{XLA_FFI_CallFrame_STRUCT_SIZE, nullptr, &api, nullptr, XLA_FFI_ExecutionStage_EXECUTE};
  frame.args = {XLA_FFI_Args_STRUCT_SIZE, nullptr, int64_t(inputs.size()), input_types.data(), inputs.data()};
  frame.rets = {XLA_FFI_Rets_STRUCT_SIZE, nullptr, int64_t(results.size()), result_types.data(), results.data()};
  frame.attrs = {XLA_FFI_Attrs_STRUCT_SIZE, nullptr, int64_t(names.size()), attribute_types.data(), names.data(),
                 attributes.data()};
  // XLA's threads flush subnormal floats to zero.
  __builtin_aarch64_set_fpcr(__builtin_aarch64_get_fpcr() | 1 << 24);
  reinterpret_cast<XLA_FFI_Handler*>(symbol)(&frame);
  for (const Item& item : items) {
    if (item.kind == 'r') fwrite(item.buffer.data, 1, item.bytes.size(), stdout);
  }
}
