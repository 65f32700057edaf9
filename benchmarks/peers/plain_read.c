// Reads memory as fast as a simple loop can: from several places at once, a cache line from each in turn.

#include <stddef.h>
#include <stdint.h>

// A vector that is wider than the processor's would be summed on the stack, at a third of the rate.
typedef uint64_t Vector __attribute__((vector_size(__BIGGEST_ALIGNMENT__), aligned(8)));

enum { kLineVectors = 64 / sizeof(Vector) };

// Reads `streams * lines` lines.
uint64_t read_lines(const Vector* first, size_t streams, size_t lines) {
  Vector sum = {0};
  for (size_t line = 0; line < lines; ++line) {
    for (size_t stream = 0; stream < streams; ++stream) {
      const Vector* own = first + (stream * lines + line) * kLineVectors;
      __builtin_prefetch(own + 8 * kLineVectors);
      for (int part = 0; part < kLineVectors; ++part) sum += own[part];
    }
  }
  uint64_t total = 0;
  for (size_t lane = 0; lane < sizeof(Vector) / 8; ++lane) total += sum[lane];
  return total;
}
