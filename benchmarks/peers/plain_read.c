// Reads memory as fast as a simple loop can: from several places at once, a cache line from each in turn.

#include <stddef.h>
#include <stdint.h>

typedef uint64_t Line __attribute__((vector_size(64), aligned(8)));

// Reads `streams * lines` lines.
uint64_t read_lines(const Line* first, size_t streams, size_t lines) {
  Line sum = {0};
  for (size_t line = 0; line < lines; ++line) {
    for (size_t stream = 0; stream < streams; ++stream) {
      const Line* own = first + stream * lines + line;
      __builtin_prefetch(own + 8);
      sum += *own;
    }
  }
  return sum[0] + sum[1] + sum[2] + sum[3] + sum[4] + sum[5] + sum[6] + sum[7];
}
