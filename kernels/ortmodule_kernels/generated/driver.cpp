// Runs a generated kernel over tensors of any rank: shares the rows among threads, and finishes sums over rows.
// It is compiled once, so that each kernel is only its inner loops.
#include "generated.h"

namespace {

// Written by cpp.py, as 64-bit words.
struct Launch {
  Kernel kernel;
  i64 rank, columns, operands, sums, spills;
  i64 most_parts;    // how many threads the work is worth
  i64 split_rows;    // whether threads may share a row
  i64 samples;       // equal runs of rows, which no part straddles
  i64 tail[];

  const i64* sizes() const { return tail; }
  const i64* stride_bytes(i64 axis) const { return tail + rank + axis * operands; }  // axis `rank` is the columns
  const i64* sum_widths() const { return stride_bytes(rank + 1); }
  const i64* sum_heights() const { return sum_widths() + sums; }  // 1, or a row for each sample
};

struct Range { i64 begin, end; };

enum Status { DONE, INDEX_OUT_OF_RANGE, OUT_OF_MEMORY, NO_STORAGE };

constexpr i64 ROWS_BEFORE_CARRY = 32;  // sums over rows have two levels, which keeps their error small

i64 min(i64 a, i64 b) { return a < b ? a : b; }

Range share(i64 size, i64 part, i64 parts, i64 unit) {
  i64 units = (size + unit - 1) / unit;
  return {min(size, units * part / parts * unit), min(size, units * (part + 1) / parts * unit)};
}

void carry(float* totals, float* recent, i64 count) {
  for (i64 i = 0; i < count; i += LANES) accumulate(totals + i, load(recent + i)), store(recent + i, vfloat{});
}

// `totals` holds a row for each sum, followed by the kernel's own buffers.
bool run_part(const Launch& launch, char* const* bases, Range rows, Range columns, float* totals, i64 pitch) {
  const i64 inner = launch.rank - 1, summed = launch.sums * pitch;
  char* data[launch.operands];
  const auto* numbers = (const Number*)(bases + launch.operands + launch.sums);
  Tile tile{data, launch.stride_bytes(inner), numbers, totals + summed, pitch, 0, columns.end - columns.begin, 0,
            launch.columns};
  for (i64 i = 0; i < 2 * summed; i += LANES) store(totals + i, vfloat{});

  for (i64 row = rows.begin, uncarried = 0; row < rows.end; row += tile.rows) {
    for (i64 i = 0; i < launch.operands; i++) data[i] = bases[i] + columns.begin * launch.stride_bytes(inner + 1)[i];
    for (i64 axis = inner, rest = row; axis >= 0; rest /= launch.sizes()[axis--]) {
      i64 position = rest % launch.sizes()[axis];
      for (i64 i = 0; i < launch.operands; i++) data[i] += position * launch.stride_bytes(axis)[i];
      if (axis == inner) tile.rows = min(min(rows.end - row, launch.sizes()[axis] - position), ROWS_BEFORE_CARRY);
    }
    tile.first_index = row * launch.columns + columns.begin;
    if (!launch.kernel(tile)) return false;
    uncarried += tile.rows;
    if (uncarried >= ROWS_BEFORE_CARRY || row + tile.rows == rows.end) carry(totals, tile.buffers, summed), uncarried = 0;
  }
  return true;
}

}  // namespace

// `arguments` holds the operands' addresses, then those of the float32 sums, then the numbers.
extern "C" int run(const Launch& launch, char* const* arguments, int threads) {
  for (i64 i = 0; i < launch.operands; i++)
    if (!arguments[i]) return NO_STORAGE;
  i64 rows = 1;
  for (i64 axis = 0; axis < launch.rank; axis++) rows *= launch.sizes()[axis];
  i64 parts = min(threads, launch.most_parts);
  const bool by_columns = launch.split_rows && rows < 8 * parts && rows < launch.columns / 64;
  if (!by_columns) parts = min(parts, rows);
  const i64 workers = parts;
  if (launch.samples > 1)
    for (parts = launch.samples; parts % workers && parts < 8 * workers && parts < rows;) parts += launch.samples;

  const i64 pitch = (launch.columns + 15) / 16 * 16, per_part = (2 * launch.sums + launch.spills) * pitch;
  void* allocation = __builtin_malloc(parts * per_part * sizeof(float) + 64);
  if (!allocation) return OUT_OF_MEMORY;
  float* memory = (float*)(((u64)allocation + 63) / 64 * 64);

  auto work = [&](i64 part) {
    Range own_rows = by_columns ? Range{0, rows} : share(rows, part, parts, 1);
    Range own_columns = by_columns ? share(launch.columns, part, parts, 64) : Range{0, launch.columns};
    return run_part(launch, arguments, own_rows, own_columns, memory + part * per_part, pitch);
  };
  bool valid = true;
  if (workers == 1) {
    for (i64 part = 0; part < parts; part++) valid = work(part) && valid;
  } else {
#pragma omp parallel for schedule(static) num_threads(threads) reduction(&& : valid)
    for (i64 part = 0; part < parts; part++) valid = work(part) && valid;
  }

  for (i64 sum = 0; sum < launch.sums; sum++) {
    const i64 width = launch.sum_widths()[sum], height = launch.sum_heights()[sum], each = parts / height;
    for (i64 row = 0; row < height; row++)
      sweep(width, EACH_VECTOR {
        vfloat total = {};
        for (i64 part = row * each; part < (row + 1) * each; part++)
          total += load(memory + part * per_part + sum * pitch + column);
        store((float*)arguments[launch.operands + sum] + row * width + column, total, count);
      });
  }
  __builtin_free(allocation);
  return valid ? DONE : INDEX_OUT_OF_RANGE;
}
