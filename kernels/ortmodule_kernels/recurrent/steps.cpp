// The time loop of one recurrent layer. layer.py defines CELL and fills in the plan.
//
// The recurrent weights are packed once for all steps. A step multiplies by them, gate by gate, and runs the cell on
// the sums while they are in the cache. Rows are in the order of a PackedSequence: by step, then by sequence.
#include "gemm.h"
#include "threads.h"
using namespace gemm;

enum Cell { lstm, gru, rnn_tanh, rnn_relu };
constexpr int GATES = CELL == lstm ? 4 : CELL == gru ? 3 : 1;

// In backward, `y`, `h` and `c` hold their gradients.
struct Plan {
  i64 directions, steps, sequences, rows, width;
  i64 pitch;           // the width, padded to more than whole vectors
  const i64* running;  // [step]: how many sequences have it
  Matrix weights[2];
  const float* biases;       // [direction, gate, width]
  float* gates;              // [direction, row, gate, width]: the input's part; after forward, the activations
  float *before, *extra;     // [direction, row, width]: the old h; the old c, or a GRU's third recurrent part
  float* y;                  // [row, direction, width]
  float *h, *c;              // [direction, sequence, width]: from one end of the loop to the other
  float *d_input, *d_state;  // as `gates`: the gradients of their two parts, which differ only in a GRU
  float* packed;             // [direction, gate, width, pitch]
  float* scratch;            // [3, direction, sequence, gate, pitch]: the factors of even and odd steps, and the sums
};

// ---- Cells, on one vector of units ----

struct Units {
  const Plan& plan;
  i64 direction, sequence, row, first;
  int count;

  float* state(float* p) const { return p + (direction * plan.sequences + sequence) * plan.width + first; }
  float* saved(float* p) const { return p + (direction * plan.rows + row) * plan.width + first; }
  float* gate(float* p, int g) const { return p + ((direction * plan.rows + row) * GATES + g) * plan.width + first; }
  float* y() const { return plan.y + (row * plan.directions + direction) * plan.width + first; }
  vfloat get(const float* p) const { return load(p, count); }
  void set(float* p, vfloat x) const { store(p, x, count); }
};

SIMD_INLINE void cell_forward(const Units& u, const vfloat (&sums)[4]) {
  const Plan& plan = u.plan;
  vfloat given[4], recurrent[4], gates[4], h;
  for (int g = 0; g < GATES; g++) {
    given[g] = u.get(u.gate(plan.gates, g));
    recurrent[g] = sums[g] + u.get(plan.biases + (u.direction * GATES + g) * plan.width + u.first);
    gates[g] = given[g] + recurrent[g];
  }
  if constexpr (CELL == lstm) {
    auto& [admit, keep, fresh, show] = gates;
    admit = sigmoid(admit), keep = sigmoid(keep), fresh = tanh(fresh), show = sigmoid(show);
    vfloat old = u.get(u.state(plan.c)), c = keep * old + admit * fresh;
    u.set(u.saved(plan.extra), old), u.set(u.state(plan.c), c);
    h = show * tanh(c);
  } else if constexpr (CELL == gru) {
    auto& [reset, keep, fresh, _] = gates;
    reset = sigmoid(reset), keep = sigmoid(keep), fresh = tanh(given[2] + reset * recurrent[2]);
    u.set(u.saved(plan.extra), recurrent[2]);
    h = fresh + keep * (u.get(u.state(plan.h)) - fresh);
  } else {
    h = gates[0] = CELL == rnn_tanh ? tanh(gates[0]) : maximum(gates[0], vfloat{});
  }
  for (int g = 0; g < GATES; g++) u.set(u.gate(plan.gates, g), gates[g]);
  u.set(u.state(plan.h), h), u.set(u.y(), h);
}

// Gives the gradients of the recurrent parts, and leaves in `h` what reaches the old state past them.
SIMD_INLINE void cell_backward(const Units& u, vfloat (&d)[4]) {
  const Plan& plan = u.plan;
  vfloat gates[4], dh = u.get(u.state(plan.h)) + u.get(u.y()), direct = {};
  for (int g = 0; g < GATES; g++) gates[g] = u.get(u.gate(plan.gates, g));
  if constexpr (CELL == lstm) {
    auto [admit, keep, fresh, show] = gates;
    vfloat old = u.get(u.saved(plan.extra)), squashed = tanh(keep * old + admit * fresh);
    vfloat dc = u.get(u.state(plan.c)) + dh * show * (1 - squashed * squashed);
    d[0] = dc * fresh * admit * (1 - admit), d[1] = dc * old * keep * (1 - keep);
    d[2] = dc * admit * (1 - fresh * fresh), d[3] = dh * squashed * show * (1 - show);
    u.set(u.state(plan.c), dc * keep);
  } else if constexpr (CELL == gru) {
    auto [reset, keep, fresh, _] = gates;
    d[2] = dh * (1 - keep) * (1 - fresh * fresh);
    d[1] = dh * (u.get(u.saved(plan.before)) - fresh) * keep * (1 - keep);
    d[0] = d[2] * u.get(u.saved(plan.extra)) * reset * (1 - reset);
    for (int g = 0; g < GATES; g++) u.set(u.gate(plan.d_input, g), d[g]);
    d[2] *= reset, direct = dh * keep;
  } else {
    d[0] = CELL == rnn_tanh ? dh * (1 - gates[0] * gates[0]) : gates[0] <= 0 ? vfloat{} : dh;
  }
  for (int g = 0; g < GATES; g++) u.set(u.gate(plan.d_state, g), d[g]);
  u.set(u.state(plan.h), direct);
}

// ---- Products of few rows. A tile has just as many as there are, and fetches the next panel as it goes. ----

template <int ROWS, int VECTORS>
static void tile(const float* a, const float* panel, i64 words, float* out, i64 stride, const float* ahead) {
  vfloat sums[ROWS][VECTORS] = {};
  for (i64 k = 0; k < words; k++, panel += VECTORS * LANES) {
    __builtin_prefetch(ahead + k * LANES, 0, 2);
    vfloat b[VECTORS];
#pragma GCC unroll 4
    for (int j = 0; j < VECTORS; j++) b[j] = in_register(load(panel + j * LANES));
#pragma GCC unroll 32
    for (int i = 0; i < ROWS * VECTORS; i++)
      multiply_add(sums[i / VECTORS][i % VECTORS], a + i / VECTORS * stride + k, b[i % VECTORS]);
  }
#pragma GCC unroll 32
  for (int i = 0; i < ROWS * VECTORS; i++)
    store(out + i / VECTORS * stride + i % VECTORS * LANES, sums[i / VECTORS][i % VECTORS]);
}

template <int ROWS = TILE_ROWS>
static auto tile_of(i64 rows, i64 vectors) {
  if constexpr (ROWS > 1)
    if (rows < ROWS) return tile_of<ROWS - 1>(rows, vectors);
  return vectors == 1 ? tile<ROWS, 1> : vectors == 2 ? tile<ROWS, 2> : tile<ROWS, 3>;
}

// ---- Threads ----

// How many parts each axis is cut into. Only threads that share out the units wait for each other at every step.
struct Grid {
  i64 directions = 1, sequences = 1, units = 1;

  Grid(const Plan& plan, i64 team) {
    constexpr i64 WAIT = 8000, CACHED = 512 << 10;  // in multiplications of vectors; in bytes
    i64 best = -1, vectors = divide_up(plan.width, LANES);
    for (i64 d = 1; d <= least(plan.directions, team); d++) {
      for (i64 s = 1; s <= least(plan.sequences, team / d); s++) {
        for (i64 u = 1; u <= least(vectors, team / d / s); u++) {
          i64 weights = GATES * plan.width / PER_WORD * divide_up(vectors, u), rows = divide_up(plan.sequences, s);
          i64 reading = weights * sizeof(vfloat) > CACHED ? 8 : 2;  // takes as long as multiplying this many rows
          i64 cost = plan.directions / d * (weights * (rows + reading) + (u > 1) * WAIT);
          if (best < 0 || cost < best) best = cost, directions = d, sequences = s, units = u;
        }
      }
    }
  }
};

// One thread's share of one direction: every `stride`th sequence, which evens out their lengths, and a run of units.
struct Share {
  const Plan& plan;
  i64 direction, first_sequence, stride, begin, end;

  static constexpr int PANEL = 3 * LANES;

  i64 words() const { return divide_up(plan.width, PER_WORD); }
  float* panel(int gate, i64 unit) const {
    return plan.packed + (direction * GATES + gate) * plan.width * plan.pitch + unit * words();
  }
  float* scratch(int part, i64 sequence, int gate) const {
    i64 row = (part * plan.directions + direction) * plan.sequences + sequence;
    return plan.scratch + (row * GATES + gate) * plan.pitch;
  }
  i64 vectors_at(i64 unit) const { return divide_up(least(end - unit, PANEL), LANES); }

  void pack_weights(bool is_backward) const {
    for (int g = first_sequence; g < GATES; g += stride) {
      Matrix square = plan.weights[direction].from(g * plan.width, 0);
      square = is_backward ? square : square.transposed();
      for (i64 unit = begin; unit < end; unit += PANEL)
        pack(square.from(0, unit), plan.width, least(end - unit, PANEL), vectors_at(unit) * LANES, panel(g, unit));
    }
  }

  template <class Visit>
  void for_units(i64 first_row, i64 running, Visit visit) const {
    for (i64 sequence = first_sequence; sequence < running; sequence += stride) {
      i64 row = first_row + sequence, unit = begin;
      for (; unit + LANES <= end; unit += LANES) visit(Units{plan, direction, sequence, row, unit, LANES});
      if (unit < end) visit(Units{plan, direction, sequence, row, unit, int(end - unit)});
    }
  }

  void set_factor(int parity, const Units& u, int gate, vfloat x) const {
    x = first_lanes(u.count) ? x : vfloat{};
    if constexpr (PER_WORD == 1) store(scratch(parity, u.sequence, gate) + u.first, x);
    else store((Operand*)scratch(parity, u.sequence, gate) + u.first, x);
  }
  vfloat sum(const Units& u, int gate) const { return load(scratch(2, u.sequence, gate) + u.first); }

  // In forward all gates have the same factor.
  void multiply(int parity, i64 running, bool is_backward) const {
    i64 rows = running > first_sequence ? divide_up(running - first_sequence, stride) : 0;
    i64 tiles = divide_up(rows, TILE_ROWS);
    for (int g = 0; g < GATES; g++) {
      for (i64 unit = begin; unit < end; unit += PANEL) {
        const float* next = unit + PANEL < end ? panel(g, unit + PANEL) : panel((g + 1) % GATES, begin);
        for (i64 i = 0; i < tiles; i++) {
          i64 from = rows * i / tiles, sequence = first_sequence + from * stride;
          tile_of(rows * (i + 1) / tiles - from, vectors_at(unit))(
              scratch(parity, sequence, is_backward ? g : 0), panel(g, unit), words(), scratch(2, sequence, g) + unit,
              stride * GATES * plan.pitch, next + i % 3 * words() * LANES);
        }
      }
    }
  }

  template <bool BACKWARD>
  void run(bool waits) const {
    bool descends = BACKWARD != bool(direction);
    for (i64 done = 0, row = descends ? plan.rows : 0; done < plan.steps; done++) {
      i64 running = plan.running[descends ? plan.steps - 1 - done : done], parity = done % 2;
      row -= descends * running;
      for_units(row, running, [&](const Units& u) INLINE {
        vfloat factors[4];
        if (BACKWARD) cell_backward(u, factors);
        else u.set(u.saved(plan.before), factors[0] = u.get(u.state(plan.h)));
        for (int g = 0; g < (BACKWARD ? GATES : 1); g++) set_factor(parity, u, g, factors[g]);
      });
      if (waits) {
#pragma omp barrier
      }
      multiply(parity, running, BACKWARD);
      for_units(row, running, [&](const Units& u) INLINE {
        vfloat sums[4], total = {};
        for (int g = 0; g < GATES; g++) total += sums[g] = sum(u, g);
        if (BACKWARD) u.set(u.state(plan.h), u.get(u.state(plan.h)) + total);
        else cell_forward(u, sums);
      });
      row += !descends * running;
    }
  }
};

// Each sum belongs to one thread and has one order, so the bits do not depend on the team.
extern "C" void run_steps(const Plan* given, bool is_backward, int threads) {
  constexpr double WORK_PER_THREAD = 1 << 17;
  const Plan& plan = *given;
  double work = double(plan.directions) * plan.rows * GATES * plan.width * plan.width;
#pragma omp parallel num_threads(threads) if (work > 2 * WORK_PER_THREAD)
  {
    Grid grid(plan, omp_get_num_threads());
    i64 own = omp_get_thread_num(), vectors = divide_up(plan.width, LANES);
    i64 sequence = own / grid.directions % grid.sequences;
    i64 units = own / grid.directions / grid.sequences;  // a thread beyond the grid has none, and only waits
    auto border = [&](i64 part) { return least(vectors * part / grid.units * LANES, plan.width); };
    for (i64 direction = own % grid.directions; direction < plan.directions; direction += grid.directions) {
      Share share{plan, direction, sequence, grid.sequences, border(units), border(units + 1)};
      share.pack_weights(is_backward);
#pragma omp barrier
      is_backward ? share.run<true>(grid.units > 1) : share.run<false>(grid.units > 1);
    }
  }
}
