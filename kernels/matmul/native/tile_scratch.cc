// Apart from the kernels, which are compiled for each instruction set and so may use no library templates.

#include "backends/native/workspace.h"
#include "kernel.h"

namespace jaxq {

uint8_t* tile_scratch(size_t bytes) {
  thread_local Workspace workspace;
  return static_cast<uint8_t*>(workspace.bytes(bytes));
}

}  // namespace jaxq
