// Makes the calls of a graph one after another, as XLA would. `graph.py` encodes them.

#include <cstring>
#include <vector>

#include "xla/ffi/api/ffi.h"

namespace jaxq {
namespace {

namespace ffi = xla::ffi;

enum class Space : int64_t { kOperand, kResult, kScratch, kAddress };

// An attribute's name begins with the number of its set.
constexpr size_t kPrefixDigits = 4;

// It is followed by a `Buffer` for each input, and then for each output.
struct Call {
  int64_t handler, first_attribute, attributes, inputs, outputs;
};

// It is followed by its `rank` sizes.
struct Buffer {
  Space space;
  int64_t place, type, rank;
};

class GraphRunner {
 public:
  // The first operand is the address table, the last result the scratch memory, the last attribute the calls.
  explicit GraphRunner(const XLA_FFI_CallFrame& graph)
      : graph_(graph), addresses_(static_cast<void* const*>(data_of(graph.args.args[0]))) {
    const auto& calls = *static_cast<const XLA_FFI_Array*>(graph.attrs.attrs[graph.attrs.size - 1]);
    next_ = static_cast<int64_t*>(calls.data);
    end_ = next_ + calls.size;
    for (int64_t i = 0; i + 1 < graph.attrs.size; ++i) {
      names_.push_back({graph.attrs.names[i]->ptr + kPrefixDigits, graph.attrs.names[i]->len - kPrefixDigits});
    }
    for (XLA_FFI_ByteSpan& name : names_) name_pointers_.push_back(&name);
  }

  XLA_FFI_Error* run() {
    while (next_ < end_) {
      if (XLA_FFI_Error* error = make_call(take<Call>())) return error;
    }
    return nullptr;
  }

 private:
  static void* data_of(void* buffer) { return static_cast<XLA_FFI_Buffer*>(buffer)->data; }

  template <typename Record>
  Record take() {
    Record record;
    std::memcpy(&record, next_, sizeof record);
    next_ += sizeof record / sizeof *next_;
    return record;
  }

  void* locate(const Buffer& buffer) const {
    switch (buffer.space) {
      case Space::kOperand: return data_of(graph_.args.args[buffer.place]);
      case Space::kResult: return data_of(graph_.rets.rets[buffer.place]);
      case Space::kScratch: return static_cast<char*>(data_of(graph_.rets.rets[graph_.rets.size - 1])) + buffer.place;
      default: return addresses_[buffer.place];
    }
  }

  XLA_FFI_Error* make_call(const Call& call) {
    buffers_.resize(call.inputs + call.outputs);
    pointers_.clear();
    for (XLA_FFI_Buffer& buffer : buffers_) {
      const Buffer encoded = take<Buffer>();
      buffer = {XLA_FFI_Buffer_STRUCT_SIZE, nullptr, XLA_FFI_DataType(encoded.type), locate(encoded), encoded.rank, next_};
      next_ += encoded.rank;
      pointers_.push_back(&buffer);
    }
    input_kinds_.resize(call.inputs, XLA_FFI_ArgType_BUFFER);
    output_kinds_.resize(call.outputs, XLA_FFI_RetType_BUFFER);
    const int64_t first = call.first_attribute;
    XLA_FFI_CallFrame frame{XLA_FFI_CallFrame_STRUCT_SIZE, nullptr, graph_.api, graph_.ctx, graph_.stage};
    frame.args = {XLA_FFI_Args_STRUCT_SIZE, nullptr, call.inputs, input_kinds_.data(), pointers_.data()};
    frame.rets = {XLA_FFI_Rets_STRUCT_SIZE, nullptr, call.outputs, output_kinds_.data(), pointers_.data() + call.inputs};
    frame.attrs = {XLA_FFI_Attrs_STRUCT_SIZE, nullptr, call.attributes, graph_.attrs.types + first,
                   name_pointers_.data() + first, graph_.attrs.attrs + first};
    return reinterpret_cast<XLA_FFI_Handler*>(addresses_[call.handler])(&frame);
  }

  const XLA_FFI_CallFrame& graph_;
  void* const* const addresses_;
  int64_t *next_, *end_;
  std::vector<XLA_FFI_ByteSpan> names_;
  std::vector<XLA_FFI_ByteSpan*> name_pointers_;
  std::vector<XLA_FFI_Buffer> buffers_;
  std::vector<void*> pointers_;
  std::vector<XLA_FFI_ArgType> input_kinds_;
  std::vector<XLA_FFI_RetType> output_kinds_;
};

ffi::Error copy(ffi::AnyBuffer source, ffi::Result<ffi::AnyBuffer> copied) {
  if (source.size_bytes() != copied->size_bytes()) return ffi::Error::InvalidArgument("jaxq_copy: the sizes differ");
  std::memcpy(copied->untyped_data(), source.untyped_data(), source.size_bytes());
  return ffi::Error::Success();
}

}  // namespace
}  // namespace jaxq

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxq_copy, jaxq::copy,
                              xla::ffi::Ffi::Bind().Arg<xla::ffi::AnyBuffer>().Ret<xla::ffi::AnyBuffer>());

extern "C" XLA_FFI_Error* jaxq_call_graph(XLA_FFI_CallFrame* frame) {
  // XLA first asks a handler for the version of its interface, which is the same for all in this library.
  if (frame->extension_start && frame->extension_start->type == XLA_FFI_Extension_Metadata) return jaxq_copy(frame);
  return jaxq::GraphRunner(*frame).run();
}

#pragma GCC visibility pop
