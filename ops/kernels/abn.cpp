// The layer's CPU kernels, behind a C interface. ops/backends/interface.py defines each one.
//
// Work is cut into tasks by shape alone, and sums are merged in task order, so results have the
// same bits on any number of threads.

#include <algorithm>
#include <limits>
#include <vector>

#include "abn_tasks.h"
#include "simd.h"

#if defined(__linux__)
#include <sys/mman.h>
#endif

namespace leanseg {
namespace {

enum Partial { kCount, kBatchMean, kM2, kResidualSquares, kLow, kHigh, kResidualLow, kPartialRows };
enum Table { kMean, kInvstd, kWeight, kBias, kRisk, kTotalCount };
// Rows of per-channel coefficients. The first four are the table's.
enum Coefficient { kScale = kBias + 1, kInverseWeight, kIsKept, kShift, kSlope, kCoefficientRows };

constexpr double kInfinity = std::numeric_limits<double>::infinity();

struct Activation {
  double elu, stored_slope, inverse_slope, gradient_slope, reach, elu_reach, floor;
};

// Page faults on a fresh tensor cost more than the arithmetic, and huge pages avoid most of them.
template <class T>
void expect_to_fill(T* data, const Shape& shape) {
#if defined(MADV_HUGEPAGE)
  constexpr uintptr_t page = 4096, least = 4 << 20;
  uintptr_t begin = uintptr_t(data), end = begin + shape.size() * sizeof(T);
  if (!data || end - begin < least) return;
  begin = (begin + page - 1) / page * page;
  madvise(reinterpret_cast<void*>(begin), end / page * page - begin, MADV_HUGEPAGE);
#endif
}

// Statistics

struct Moments {
  double count = 0, mean = 0, m2 = 0;

  INLINE void merge(double other_count, double other_mean, double other_m2) {
    double gap = other_mean - mean, share = other_count / (count + other_count);
    m2 += other_m2 + gap * gap * count * share;
    mean += gap * share;
    count += other_count;
  }

  // A short block's sums of x − pivot, where the pivot is one of its own values.
  INLINE void merge_block(double size, double pivot, double sum, double squares) {
    double offset = sum / size;
    merge(size, pivot + offset, std::max(squares - sum * offset, 0.0));
  }
};

template <class T>
void plane_statistics(const T* x, const T* residual, const Shape& shape, const Task& task,
                      bool extremes, Real<T>* partial) {
  using V = Vector<T>;
  Moments moments;
  double residual_squares = 0;
  V low = splat(Real<T>(kInfinity)), high = -low, residual_low{};
  for_plane_blocks(shape, task, [&](int64_t, int64_t start, int64_t length) INLINE_LAMBDA {
    V pivot = splat(load(x + start, 1)[0]), sum{}, squares{}, shortcut_squares{};
    for_vectors<T>(length, [&](int64_t i, auto lanes) INLINE_LAMBDA {
      V value = pad(load(x + start + i, lanes), pivot, lanes), centred = value - pivot;
      sum += centred;
      squares += centred * centred;
      if (extremes) low = minimum(low, value), high = maximum(high, value);
      if (!residual) return;
      V shortcut = load(residual + start + i, lanes);
      shortcut_squares += shortcut * shortcut;
      if (extremes) residual_low = minimum(residual_low, shortcut);
    });
    moments.merge_block(length, pivot[0], sum_lanes(sum), sum_lanes(squares));
    if (residual) residual_squares += sum_lanes(shortcut_squares);
  });
  for (int lane = 1; extremes && lane < kLanes<T>; ++lane) {
    low[0] = minimum(low[0], low[lane]);
    high[0] = maximum(high[0], high[lane]);
    residual_low[0] = minimum(residual_low[0], residual_low[lane]);
  }
  double rows[] = {moments.count, moments.mean, moments.m2,     residual_squares,
                   low[0],        high[0],      residual_low[0]};
  for (int row = 0; row < kPartialRows; ++row) partial[row * shape.channels + task.channel] = rows[row];
}

template <class T>
void row_statistics(const T* x, const T* residual, const Shape& shape, const Task& task,
                    bool extremes, Real<T>* partial) {
  using V = Vector<T>;
  enum { kPivot, kSum, kSquares, kShortcutSquares, kMin, kMax, kShortcutMin, kRows };
  const int64_t channels = shape.channels;
  Rows<T> block(kRows, channels);
  std::fill_n(block[kMin], channels, kInfinity);
  std::fill_n(block[kMax], channels, -kInfinity);
  std::vector<double> totals(3 * channels);
  double *means = totals.data(), *m2 = means + channels, *residual_squares = m2 + channels;
  for (int64_t first = task.begin; first < task.end; first += kBlockRows) {
    int64_t size = std::min(kBlockRows, task.end - first);
    for_vectors<T>(channels, [&](int64_t c, auto lanes) INLINE_LAMBDA {
      store(block[kPivot] + c, load(x + first * channels + c, lanes));
      for (int row : {kSum, kSquares, kShortcutSquares}) store(block[row] + c, V{});
    });
    const auto sums = block.view();
    for (int64_t start = first * channels; start < (first + size) * channels; start += channels) {
      for_vectors<T>(channels, [=](int64_t c, auto lanes) INLINE_LAMBDA {
        V value = load(x + start + c, lanes), centred = value - sums.get(kPivot, c);
        sums.add(kSum, c, centred);
        sums.add(kSquares, c, centred * centred);
        if (extremes) sums.set(kMin, c, minimum(sums.get(kMin, c), value));
        if (extremes) sums.set(kMax, c, maximum(sums.get(kMax, c), value));
        if (!residual) return;
        V shortcut = load(residual + start + c, lanes);
        sums.add(kShortcutSquares, c, shortcut * shortcut);
        if (extremes) sums.set(kShortcutMin, c, minimum(sums.get(kShortcutMin, c), shortcut));
      });
    }
    double seen = first - task.begin;
    for (int64_t c = 0; c < channels; ++c) {
      Moments moments{seen, means[c], m2[c]};
      moments.merge_block(size, block[kPivot][c], block[kSum][c], block[kSquares][c]);
      means[c] = moments.mean;
      m2[c] = moments.m2;
      residual_squares[c] += block[kShortcutSquares][c];
    }
  }
  std::fill_n(partial + kCount * channels, channels, task.end - task.begin);
  std::copy(totals.begin(), totals.end(), partial + kBatchMean * channels);
  std::copy_n(block[kMin], channels, partial + kLow * channels);
  std::copy_n(block[kMax], channels, partial + kHigh * channels);
  std::copy_n(block[kShortcutMin], channels, partial + kResidualLow * channels);
}

// The channel table

struct Totals {
  Moments moments;
  double residual_squares = 0, low = kInfinity, high = -kInfinity, residual_low = kInfinity;
};

template <class R>
std::vector<Totals> merge_parts(const R* partials, int64_t parts, int64_t channels, bool extremes) {
  std::vector<Totals> totals(channels);
  for (const R* part = partials; parts--; part += kPartialRows * channels) {
    if (part[kCount] == 0) continue;
    for (int64_t c = 0; c < channels; ++c) {
      auto at = [&](int row) -> double { return part[row * channels + c]; };
      totals[c].moments.merge(at(kCount), at(kBatchMean), at(kM2));
      totals[c].residual_squares += at(kResidualSquares);
      if (!extremes) continue;
      totals[c].low = std::min(totals[c].low, at(kLow));
      totals[c].high = std::max(totals[c].high, at(kHigh));
      totals[c].residual_low = std::min(totals[c].residual_low, at(kResidualLow));
    }
  }
  return totals;
}

double risk(const Totals& total, double mean, double scale, double bias, const Activation& act) {
  const Moments& batch = total.moments;
  double gap = batch.mean - mean;
  double signal = std::abs(scale) * std::sqrt(batch.m2 / batch.count + gap * gap);
  double noise = std::max(std::sqrt(bias * bias + total.residual_squares / batch.count), act.floor);
  double risk = noise / (signal * act.reach);
  if (!act.elu) return risk;
  double lowest = std::min(scale * (total.low - mean), scale * (total.high - mean));
  double magnified = std::exp(-(lowest + bias + total.residual_low));
  return std::max(risk, magnified / (std::min(signal, 1.0) * act.elu_reach));
}

// Apply, and its inverse

// The table, with what follows from it.
template <class T>
Rows<T> coefficients_from(const Real<T>* table, int64_t channels, const int32_t* slots) {
  Rows<T> rows(kCoefficientRows, channels);
  for (int row = kMean; row <= kBias; ++row) std::copy_n(table + row * channels, channels, rows[row]);
  for (int64_t c = 0; c < channels; c += kLanes<T>) {
    Vector<T> weight = load(rows[kWeight] + c);
    store(rows[kScale] + c, weight * load(rows[kInvstd] + c));
    store(rows[kInverseWeight] + c, weight == 0 ? weight : 1 / weight);
  }
  for (int64_t c = 0; slots && c < channels; ++c) rows[kIsKept][c] = slots[c] >= 0;
  return rows;
}

template <class T>
struct Nonlinearity {
  using V = Vector<T>;
  bool elu, flat;  // flat: no gradient where z ≤ 0
  V stored_slope, inverse_slope, gradient_slope;

  explicit Nonlinearity(const Activation& act)
      : elu(act.elu), flat(act.gradient_slope == 0), stored_slope(splat(Real<T>(act.stored_slope))),
        inverse_slope(splat(Real<T>(act.inverse_slope))),
        gradient_slope(splat(Real<T>(act.gradient_slope))) {}

  INLINE V apply(V z) const {
    if (elu) return z > 0 ? z : expm1(minimum(z, V{})) * stored_slope;
    if (stored_slope[0] == 0) return maximum(z, V{});
    return z > 0 ? z : z * stored_slope;
  }

  INLINE V invert(V y) const {
    V scaled = y * inverse_slope;
    return y > 0 ? y : elu ? log(scaled + 1) : scaled;
  }

  // dz. `elu_slope` is α·exp(z).
  INLINE V gradient(V dy, V sign, V elu_slope) const {
    if (flat) return sign > 0 ? dy : V{};  // 0 even where dy is infinite, as for stock ReLU
    return sign > 0 ? dy : dy * (elu ? elu_slope : gradient_slope);
  }
};

template <class T>
struct Backward {
  using V = Vector<T>;
  const T *dy, *y, *residual;
  Nonlinearity<T> act;

  // dz and x̂ for one vector of a run. `kept` is the run's x, valid in its kept channels, or null.
  template <class Coefficients, class Lanes>
  INLINE void recover(int64_t start, int64_t i, Lanes lanes, const Coefficients& by, const T* kept,
                      V& dz, V& normalised) const {
    V output = load(y + start + i, lanes), sign = output, elu_slope = output + act.stored_slope;
    V shortcut = residual ? load(residual + start + i, lanes) : V{};
    normalised = (act.invert(output) - shortcut - by.get(kBias, i)) * by.get(kInverseWeight, i);
    if (kept) {
      auto is_kept = by.get(kIsKept, i) > 0;
      V centred = load(kept + i, lanes) - by.get(kMean, i);
      V z = centred * by.get(kScale, i) + by.get(kBias, i) + shortcut;
      normalised = is_kept ? centred * by.get(kInvstd, i) : normalised;
      sign = is_kept ? z : sign;
      if (act.elu) elu_slope = is_kept ? exp(minimum(z, V{})) * act.stored_slope : elu_slope;
    }
    dz = act.gradient(load(dy + start + i, lanes), sign, elu_slope);
  }
};

// Adds to `sums`, which is [2, C] and belongs to the task's part.
template <class T>
void sum_gradients(const Backward<T> pass, const Rows<T>& coefficients, const Kept<T>& kept,
                   const Shape& shape, const Task& task, double* sums) {
  using V = Vector<T>;
  const int64_t channels = shape.channels;
  if (shape.planar()) {
    const Broadcast<T, kCoefficientRows> by(coefficients, task.channel);
    for_plane_blocks(shape, task, [&](int64_t outer, int64_t start, int64_t length) INLINE_LAMBDA {
      const T* x = kept.plane(outer, task.channel);
      if (x) x += start - shape.start(outer, task.channel);
      V sum{}, dot{};
      for_vectors<T>(length, [&](int64_t i, auto lanes) INLINE_LAMBDA {
        V dz, normalised;
        pass.recover(start, i, lanes, by, x, dz, normalised);
        sum += dz;
        dot += dz * pad(normalised, V{}, lanes);
      });
      sums[task.channel] += sum_lanes(sum);
      sums[channels + task.channel] += sum_lanes(dot);
    });
    return;
  }
  Rows<T> block(2, channels);
  std::vector<T> scratch = kept.scratch();
  const auto by = coefficients.view(), partial = block.view();
  for (int64_t first = task.begin; first < task.end; first += kBlockRows) {
    for (int64_t row = first; row < std::min(first + kBlockRows, task.end); ++row) {
      const T* x = kept.row(row, scratch.data());
      for_vectors<T>(channels, [=, &pass](int64_t c, auto lanes) INLINE_LAMBDA {
        V dz, normalised;
        pass.recover(row * channels, c, lanes, by, x, dz, normalised);
        partial.add(0, c, dz);
        partial.add(1, c, dz * normalised);
      });
    }
    for (int row : {0, 1}) {
      for (int64_t c = 0; c < channels; ++c) sums[row * channels + c] += block[row][c];
      std::fill_n(block[row], channels, 0);
    }
  }
}

}  // namespace
}  // namespace leanseg

using namespace leanseg;

extern "C" {

void abn_statistics(const Shape* shape, const Activation* act, const void* x, const void* residual,
                    void* partials) {
  with_dtype(shape->dtype, [&](auto type) {
    using T = decltype(type);
    for_tasks(*shape, Order::kForwards, [&](const Task& task) {
      auto kernel = shape->planar() ? plane_statistics<T> : row_statistics<T>;
      kernel(static_cast<const T*>(x), static_cast<const T*>(residual), *shape, task, act->elu,
             static_cast<Real<T>*>(partials) + task.part * kPartialRows * shape->channels);
    });
  });
}

// `batches` is null unless the running statistics are updated. A negative momentum is 1 / batches.
void abn_channel_table(const Activation* act, bool is_double, int64_t channels, int64_t parts,
                       const void* partials, const void* weight, const void* bias,
                       void* running_mean, void* running_var, int64_t* batches, double momentum,
                       double eps, bool batch_statistics, void* table) {
  if (batches) ++*batches;
  const double share = batches && momentum < 0 ? 1.0 / *batches : momentum;
  auto fill = [&](auto* rows) {
    using R = std::remove_pointer_t<decltype(rows)>;
    const auto totals = merge_parts(static_cast<const R*>(partials), parts, channels, act->elu);
    R *means = static_cast<R*>(running_mean), *variances = static_cast<R*>(running_var);
    for (int64_t c = 0; c < channels; ++c) {
      const Moments& batch = totals[c].moments;
      double mean = batch_statistics ? batch.mean : means[c];
      double variance = batch_statistics ? batch.m2 / std::max(batch.count, 1.0) : variances[c];
      if (batches && batch.count) {
        means[c] += share * (mean - means[c]);
        variances[c] += share * (batch.m2 / std::max(batch.count - 1, 1.0) - variances[c]);
      }
      double invstd = 1 / std::sqrt(variance + eps);
      double gamma = weight ? static_cast<const R*>(weight)[c] : 1;
      double beta = bias ? static_cast<const R*>(bias)[c] : 0;
      double at_risk = parts ? risk(totals[c], mean, gamma * invstd, beta, *act) : 0;
      double column[] = {mean, invstd, gamma, beta, at_risk, batch.count};
      for (int row = kMean; row <= kTotalCount; ++row) rows[row * channels + c] = column[row];
    }
  };
  is_double ? fill(static_cast<double*>(table)) : fill(static_cast<float*>(table));
}

// The number of channels at risk. Writes their slots too, unless `slots` is null.
int64_t abn_assign_slots(const Shape* shape, const void* table, int32_t* slots) {
  int32_t count = 0;
  with_dtype(shape->dtype, [&](auto type) {
    auto* risks = static_cast<const Real<decltype(type)>*>(table) + kRisk * shape->channels;
    for (int64_t c = 0; c < shape->channels; ++c) {
      if (slots) slots[c] = risks[c] >= 1 ? count : -1;
      count += risks[c] >= 1;
    }
  });
  return count;
}

void abn_apply(const Shape* shape, const Activation* activation, const void* input,
               const void* residual_input, const void* table, void* kept_values,
               const int32_t* slots, void* output) {
  with_dtype(shape->dtype, [&](auto type) {
    using T = decltype(type);
    const T *x = static_cast<const T*>(input), *residual = static_cast<const T*>(residual_input);
    T* y = static_cast<T*>(output);
    if (y != x) expect_to_fill(y, *shape);
    const auto rows = coefficients_from<T>(static_cast<const Real<T>*>(table), shape->channels, slots);
    const Kept<T> kept(static_cast<T*>(kept_values), slots, *shape);
    for_tasks(*shape, Order::kBackwards, [&](const Task& task) {
      const Nonlinearity<T> act(*activation);
      for_runs<kCoefficientRows>(*shape, task, rows, [=, &kept, &task](
          int64_t outer, int64_t start, int64_t length, const auto& by) INLINE_LAMBDA {
        kept.save(outer, task.channel, x + start);
        for_vectors<T>(length, [&](int64_t i, auto lanes) INLINE_LAMBDA {
          auto centred = load(x + start + i, lanes) - by.get(kMean, i);
          auto z = centred * by.get(kScale, i) + by.get(kBias, i);
          if (residual) z += load(residual + start + i, lanes);
          store(y + start + i, act.apply(z), lanes);
        });
      });
    });
  });
}

void abn_gradient_sums(const Shape* shape, const Activation* act, const void* dy, const void* y,
                       const void* residual, const void* table, void* kept_values,
                       const int32_t* slots, void* sums) {
  with_dtype(shape->dtype, [&](auto type) {
    using T = decltype(type);
    const int64_t size = 2 * shape->channels;
    const auto rows = coefficients_from<T>(static_cast<const Real<T>*>(table), shape->channels, slots);
    const Kept<T> kept(static_cast<T*>(kept_values), slots, *shape);
    const Backward<T> pass{static_cast<const T*>(dy), static_cast<const T*>(y),
                           static_cast<const T*>(residual), Nonlinearity<T>(*act)};
    std::vector<double> parts(shape->parts * size);
    for_tasks(*shape, Order::kForwards, [&](const Task& task) {
      sum_gradients(pass, rows, kept, *shape, task, &parts[task.part * size]);
    });
    for (int64_t part = 1; part < shape->parts; ++part)
      for (int64_t i = 0; i < size; ++i) parts[i] += parts[part * size + i];
    std::copy_n(parts.data(), size, static_cast<Real<T>*>(sums));
  });
}

void abn_input_gradient(const Shape* shape, const Activation* act, const void* dy, const void* y,
                        const void* residual, const void* table_rows, void* kept_values,
                        const int32_t* slots, const void* sum_rows, void* dx_out, void* dz_out) {
  with_dtype(shape->dtype, [&](auto type) {
    using T = decltype(type);
    const int64_t channels = shape->channels;
    auto *table = static_cast<const Real<T>*>(table_rows), *sums = static_cast<const Real<T>*>(sum_rows);
    T *dx = static_cast<T*>(dx_out), *residual_gradient = static_cast<T*>(dz_out);
    expect_to_fill(dx, *shape);
    expect_to_fill(residual_gradient, *shape);
    auto rows = coefficients_from<T>(table, channels, slots);
    for (int64_t c = 0; sums && c < channels; ++c) {
      rows[kShift][c] = sums[c] / table[kTotalCount * channels + c];
      rows[kSlope][c] = sums[channels + c] / table[kTotalCount * channels + c];
    }
    const Kept<T> kept(static_cast<T*>(kept_values), slots, *shape);
    for_tasks(*shape, Order::kBackwards, [&](const Task& task) {
      const Backward<T> pass{static_cast<const T*>(dy), static_cast<const T*>(y),
                             static_cast<const T*>(residual), Nonlinearity<T>(*act)};
      std::vector<T> scratch = kept.scratch();
      for_runs<kCoefficientRows>(*shape, task, rows, [=, &kept, &task, &scratch](
          int64_t outer, int64_t start, int64_t length, const auto& by) INLINE_LAMBDA {
        const T* x = shape->planar() ? kept.plane(outer, task.channel) : kept.row(outer, scratch.data());
        for_vectors<T>(length, [&](int64_t i, auto lanes) INLINE_LAMBDA {
          Vector<T> dz, normalised;
          pass.recover(start, i, lanes, by, x, dz, normalised);
          if (residual_gradient) store(residual_gradient + start + i, dz, lanes);
          if (sums) dz = dz - by.get(kShift, i) - normalised * by.get(kSlope, i);
          store(dx + start + i, dz * by.get(kScale, i), lanes);
        });
      });
    });
  });
}

}  // extern "C"
