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
      V value = pad(stream(x + start + i, lanes), pivot, lanes), centred = value - pivot;
      sum += centred;
      squares += centred * centred;
      if (extremes) low = minimum(low, value), high = maximum(high, value);
      if (!residual) return;
      V shortcut = stream(residual + start + i, lanes);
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
        V value = stream(x + start + c, lanes), centred = value - sums.get(kPivot, c);
        sums.add(kSum, c, centred);
        sums.add(kSquares, c, centred * centred);
        if (extremes) sums.set(kMin, c, minimum(sums.get(kMin, c), value));
        if (extremes) sums.set(kMax, c, maximum(sums.get(kMax, c), value));
        if (!residual) return;
        V shortcut = stream(residual + start + c, lanes);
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

// All parts merged: one `Partial` in double precision, [kPartialRows, C].
template <class R>
std::vector<double> merge_parts(const R* part, int64_t parts, int64_t channels, bool extremes) {
  std::vector<double> totals(kPartialRows * channels);
  auto total = [&](int row) { return totals.data() + row * channels; };
  double count = 0;
  for (; parts--; part += kPartialRows * channels) {
    auto own = [&](int row) { return part + row * channels; };
    if (part[kCount] == 0) continue;
    if (count == 0) {
      std::copy_n(part, kPartialRows * channels, totals.data());
    } else {
      for (int64_t c = 0; c < channels; ++c) {
        Moments moments{count, total(kBatchMean)[c], total(kM2)[c]};
        moments.merge(part[kCount], own(kBatchMean)[c], own(kM2)[c]);
        total(kBatchMean)[c] = moments.mean;
        total(kM2)[c] = moments.m2;
        total(kResidualSquares)[c] += own(kResidualSquares)[c];
      }
      for (int64_t c = 0; extremes && c < channels; ++c) {
        total(kHigh)[c] = std::max<double>(total(kHigh)[c], own(kHigh)[c]);
        for (int row : {kLow, kResidualLow}) total(row)[c] = std::min<double>(total(row)[c], own(row)[c]);
      }
    }
    count += part[kCount];
  }
  std::fill_n(total(kCount), channels, count);
  return totals;
}

// The formula is `_risk` in torch_backend.py.
template <class R>
void assess_risk(const double* totals, int64_t channels, const Activation act, R* table) {
  auto total = [=](int row, int64_t c) { return totals[row * channels + c]; };
  auto at = [=](int row, int64_t c) -> double { return table[row * channels + c]; };
  const double per_value = 1 / totals[kCount];
  auto signal = [=](int64_t c) {
    double gap = total(kBatchMean, c) - at(kMean, c);
    return std::abs(at(kWeight, c) * at(kInvstd, c)) * std::sqrt(total(kM2, c) * per_value + gap * gap);
  };
  R* __restrict risk = table + kRisk * channels;
  for (int64_t c = 0; c < channels; ++c) {
    double noise = std::sqrt(at(kBias, c) * at(kBias, c) + total(kResidualSquares, c) * per_value);
    risk[c] = std::max(noise, act.floor) / (signal(c) * act.reach);
  }
  for (int64_t c = 0; act.elu && c < channels; ++c) {
    auto scaled = [=](int row) { return at(kWeight, c) * at(kInvstd, c) * (total(row, c) - at(kMean, c)); };
    double lowest = std::min(scaled(kLow), scaled(kHigh)) + at(kBias, c) + total(kResidualLow, c);
    risk[c] = std::max<R>(risk[c], std::exp(-lowest) / (std::min(signal(c), 1.0) * act.elu_reach));
  }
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

// Calls body(T{}, rare), where `rare` is a constant. The common case, with neither ELU nor kept
// channels, gets loops of its own that fit in the registers.
template <class Body>
void with_variant(const Shape& shape, bool rare, Body body) {
  with_dtype(shape.dtype, [&](auto type) {
    if constexpr (std::is_same_v<decltype(type), double>) body(type, std::true_type{});
    else rare ? body(type, std::true_type{}) : body(type, std::false_type{});
  });
}

template <class T, bool kRare>
struct Nonlinearity {
  using V = Vector<T>;
  bool elu, flat, zeros;  // where z ≤ 0: flat has no gradient, and zeros stores nothing
  V stored_slope, inverse_slope, gradient_slope;

  explicit Nonlinearity(const Activation& act)
      : elu(act.elu), flat(act.gradient_slope == 0), zeros(act.stored_slope == 0),
        stored_slope(splat(Real<T>(act.stored_slope))),
        inverse_slope(splat(Real<T>(act.inverse_slope))),
        gradient_slope(splat(Real<T>(act.gradient_slope))) {}

  INLINE V apply(V z) const {
    if (kRare && elu) return z > 0 ? z : expm1(minimum(z, V{})) * stored_slope;
    if (zeros) return maximum(z, V{});
    return z > 0 ? z : z * stored_slope;
  }

  INLINE V invert(V y) const {
    V scaled = y * inverse_slope;
    return y > 0 ? y : kRare && elu ? log(scaled + 1) : scaled;
  }

  // dz. `elu_slope` is α·exp(z).
  INLINE V gradient(V dy, V sign, V elu_slope) const {
    if (flat) return sign > 0 ? dy : V{};  // 0 even where dy is infinite, as for stock ReLU
    return sign > 0 ? dy : dy * (kRare && elu ? elu_slope : gradient_slope);
  }
};

template <class T, bool kRare>
struct Backward {
  using V = Vector<T>;
  const T *dy, *y, *residual;
  Nonlinearity<T, kRare> act;

  // dz and x̂ for one vector of a run. `kept` is the run's x, valid in its kept channels, or null.
  template <class Coefficients, class Lanes>
  INLINE void recover(int64_t start, int64_t i, Lanes lanes, const Coefficients& by, const T* kept,
                      V& dz, V& normalised) const {
    V output = stream(y + start + i, lanes), sign = output, elu_slope = output + act.stored_slope;
    V shortcut = residual ? stream(residual + start + i, lanes) : V{};
    normalised = (act.invert(output) - shortcut - by.get(kBias, i)) * by.get(kInverseWeight, i);
    if (kRare && kept) {
      auto is_kept = by.get(kIsKept, i) > 0;
      V centred = load(kept + i, lanes) - by.get(kMean, i);
      V z = centred * by.get(kScale, i) + by.get(kBias, i) + shortcut;
      normalised = is_kept ? centred * by.get(kInvstd, i) : normalised;
      sign = is_kept ? z : sign;
      if (act.elu) elu_slope = is_kept ? exp(minimum(z, V{})) * act.stored_slope : elu_slope;
    }
    dz = act.gradient(stream(dy + start + i, lanes), sign, elu_slope);
  }
};

// Adds to `sums`, which is [3, C] and belongs to the task's part.
template <class T, bool kRare>
void sum_gradients(const Backward<T, kRare> pass, const Rows<T>& coefficients, const Kept<T>& kept,
                   const Shape& shape, const Task& task, double* sums) {
  using V = Vector<T>;
  const int64_t channels = shape.channels;
  if (shape.planar()) {
    const Broadcast<T, kCoefficientRows> by(coefficients, task.channel);
    for_plane_blocks(shape, task, [&](int64_t outer, int64_t start, int64_t length) INLINE_LAMBDA {
      const T* x = kept.plane(outer, task.channel);
      if (x) x += start - shape.start(outer, task.channel);
      V sum{}, dot{}, bias{};
      for_vectors<T>(length, [&](int64_t i, auto lanes) INLINE_LAMBDA {
        V dz, normalised;
        pass.recover(start, i, lanes, by, x, dz, normalised);
        sum += dz;
        normalised = pad(normalised, V{}, lanes);
        dot += dz * normalised;
        bias += normalised;
      });
      sums[task.channel] += sum_lanes(sum);
      sums[channels + task.channel] += sum_lanes(dot);
      sums[2 * channels + task.channel] += sum_lanes(bias);
    });
    return;
  }
  Rows<T> block(3, channels);
  std::vector<T> scratch = kept.scratch();
  const auto by = coefficients.view(), partial = block.view();
  for (int64_t first = task.begin; first < task.end; first += kBlockRows) {
    for (int64_t row = first; row < std::min(first + kBlockRows, task.end); ++row) {
      const T* x = kept.row(row, scratch.data());
      for_vectors<T>(channels, [=](int64_t c, auto lanes) INLINE_LAMBDA {
        V dz, normalised;
        pass.recover(row * channels, c, lanes, by, x, dz, normalised);
        partial.add(0, c, dz);
        partial.add(1, c, dz * normalised);
        partial.add(2, c, normalised);
      });
    }
    for (int row : {0, 1, 2}) {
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
    const double *batch_mean = &totals[kBatchMean * channels], *m2 = &totals[kM2 * channels];
    const double count = totals[kCount];
    const double biased = 1 / std::max(count, 1.0), unbiased = 1 / std::max(count - 1, 1.0);
    R *means = static_cast<R*>(running_mean), *variances = static_cast<R*>(running_var);
    auto row = [=](int index) { return rows + index * channels; };
    auto copy_or_fill = [=](int index, const void* from, R otherwise) {
      if (from) std::copy_n(static_cast<const R*>(from), channels, row(index));
      else std::fill_n(row(index), channels, otherwise);
    };
    if (batch_statistics) {
      std::copy_n(batch_mean, channels, row(kMean));
      for (int64_t c = 0; c < channels; ++c) row(kInvstd)[c] = 1 / std::sqrt(m2[c] * biased + eps);
    } else {
      std::copy_n(means, channels, row(kMean));
      for (int64_t c = 0; c < channels; ++c) row(kInvstd)[c] = 1 / std::sqrt(variances[c] + eps);
    }
    for (int64_t c = 0; batches && count && c < channels; ++c) {
      means[c] += share * (batch_mean[c] - means[c]);
      variances[c] += share * (m2[c] * unbiased - variances[c]);
    }
    copy_or_fill(kWeight, weight, 1);
    copy_or_fill(kBias, bias, 0);
    std::fill_n(row(kRisk), channels, 0);
    std::fill_n(row(kTotalCount), channels, count);
    if (count) assess_risk(totals.data(), channels, *act, rows);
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
  with_variant(*shape, activation->elu, [&](auto type, auto rare) {
    using T = decltype(type);
    constexpr bool kRare = decltype(rare)::value;
    const T *x = static_cast<const T*>(input), *residual = static_cast<const T*>(residual_input);
    T* y = static_cast<T*>(output);
    if (y != x) expect_to_fill(y, *shape);
    const auto rows = coefficients_from<T>(static_cast<const Real<T>*>(table), shape->channels, slots);
    const Kept<T> kept(static_cast<T*>(kept_values), slots, *shape);
    for_tasks(*shape, Order::kBackwards, [&](const Task& task) {
      const Nonlinearity<T, kRare> act(*activation);
      for_runs<kCoefficientRows>(*shape, task, rows, [=, &kept, &task](
          int64_t outer, int64_t start, int64_t length, const auto& by) INLINE_LAMBDA {
        kept.save(outer, task.channel, x + start);
        for_vectors<T>(length, [=](int64_t i, auto lanes) INLINE_LAMBDA {
          auto centred = stream(x + start + i, lanes) - by.get(kMean, i);
          auto z = centred * by.get(kScale, i) + by.get(kBias, i);
          if (residual) z += stream(residual + start + i, lanes);
          store(y + start + i, act.apply(z), lanes);
        });
      });
    });
  });
}

void abn_gradient_sums(const Shape* shape, const Activation* act, const void* dy, const void* y,
                       const void* residual, const void* table, void* kept_values,
                       const int32_t* slots, void* sums, bool centre) {
  with_variant(*shape, act->elu || slots, [&](auto type, auto rare) {
    using T = decltype(type);
    constexpr bool kRare = decltype(rare)::value;
    const int64_t channels = shape->channels, size = 3 * channels;
    const auto rows = coefficients_from<T>(static_cast<const Real<T>*>(table), shape->channels, slots);
    const Kept<T> kept(static_cast<T*>(kept_values), slots, *shape);
    const Backward<T, kRare> pass{static_cast<const T*>(dy), static_cast<const T*>(y),
                           static_cast<const T*>(residual), Nonlinearity<T, kRare>(*act)};
    std::vector<double> parts(shape->parts * size);
    for_tasks(*shape, Order::kForwards, [&](const Task& task) {
      sum_gradients(pass, rows, kept, *shape, task, &parts[task.part * size]);
    });
    for (int64_t part = 1; part < shape->parts; ++part)
      for (int64_t i = 0; i < size; ++i) parts[i] += parts[part * size + i];
    const double count = static_cast<const Real<T>*>(table)[kTotalCount * channels];
    for (int64_t c = 0; centre && c < channels; ++c)
      parts[channels + c] -= parts[c] * parts[2 * channels + c] / count;
    std::copy_n(parts.data(), size, static_cast<Real<T>*>(sums));
  });
}

void abn_input_gradient(const Shape* shape, const Activation* act, const void* dy, const void* y,
                        const void* residual, const void* table_rows, void* kept_values,
                        const int32_t* slots, const void* sum_rows, void* dx_out, void* dz_out) {
  with_variant(*shape, act->elu || slots, [&](auto type, auto rare) {
    using T = decltype(type);
    constexpr bool kRare = decltype(rare)::value;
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
      const Backward<T, kRare> pass{static_cast<const T*>(dy), static_cast<const T*>(y),
                             static_cast<const T*>(residual), Nonlinearity<T, kRare>(*act)};
      std::vector<T> scratch = kept.scratch();
      for_runs<kCoefficientRows>(*shape, task, rows, [=, &kept, &task, &scratch](
          int64_t outer, int64_t start, int64_t length, const auto& by) INLINE_LAMBDA {
        const T* x = shape->planar() ? kept.plane(outer, task.channel) : kept.row(outer, scratch.data());
        for_vectors<T>(length, [=](int64_t i, auto lanes) INLINE_LAMBDA {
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
