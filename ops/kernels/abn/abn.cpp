// The layer's CPU kernels, behind a C interface. abn/backends/interface.py defines each one.
//
// Work is cut into tasks by shape alone, and sums are merged in task order, so results have the
// same bits on any number of threads.

#include <algorithm>
#include <vector>

#include "activation.h"
#include "statistics.h"
#include "tasks.h"
#include "simd.h"

#if defined(__linux__)
#include <sys/mman.h>
#endif

namespace leanseg {
namespace {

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

}  // namespace
}  // namespace leanseg

using namespace leanseg;

extern "C" {

void abn_statistics(const Shape* shape, const Activation* act, const void* x, void* partials) {
  with_dtype(shape->dtype, [&](auto type) {
    using T = decltype(type);
    for_tasks(*shape, Order::kForwards, [&](const Task& task) {
      auto kernel = shape->planar() ? plane_statistics<T> : row_statistics<T>;
      kernel(static_cast<const T*>(x), *shape, task, act->elu,
             static_cast<Real<T>*>(partials) + task.part * kPartialRows * shape->channels);
    });
  });
}

// A negative momentum is 1 / batches.
void abn_channel_table(const Activation* act, bool is_double, int64_t channels, int64_t parts,
                       const void* partials, const void* weight, const void* bias,
                       void* running_mean, void* running_var, int64_t* batches, double momentum,
                       double eps, bool batch_statistics, void* table) {
  if (batches) ++*batches;
  const double share = batches && momentum < 0 ? 1.0 / *batches : momentum;
  auto fill = [&](auto* rows) {
    using R = std::remove_pointer_t<decltype(rows)>;
    auto totals = merge_parts(static_cast<const R*>(partials), parts, channels, act->elu);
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
    for (int64_t c = 0; batch_statistics && means && count && c < channels; ++c) {
      means[c] += share * (batch_mean[c] - means[c]);
      variances[c] += share * (m2[c] * unbiased - variances[c]);
    }
    copy_or_fill(kWeight, weight, 1);
    copy_or_fill(kBias, bias, 0);
    std::fill_n(row(kRisk), channels, 0);
    std::fill_n(row(kTotalCount), channels, count);
    if (count && act->inverse_slope) assess_risk(totals.data(), channels, *act, rows);
  };
  is_double ? fill(static_cast<double*>(table)) : fill(static_cast<float*>(table));
}

void abn_apply(const Shape* shape, const Activation* activation, const void* input,
               const void* residual_input, const void* table, void* output) {
  with_variant(*shape, *activation, [&](auto type, auto elu) {
    using T = decltype(type);
    constexpr bool kElu = decltype(elu)::value;
    const T *x = static_cast<const T*>(input), *residual = static_cast<const T*>(residual_input);
    T* y = static_cast<T*>(output);
    if (y != x) expect_to_fill(y, *shape);
    const auto rows = coefficients_from<T>(table, shape->channels, false);
    for_tasks(*shape, Order::kBackwards, [&](const Task& task) {
      const Nonlinearity<T, kElu> act(*activation);
      for_runs<kCoefficientRows>(*shape, task, rows, [=](
          int64_t start, int64_t length, const auto& by) INLINE_LAMBDA {
        for_vectors<T>(length, [=](int64_t i, auto lanes) INLINE_LAMBDA {
          auto z = affine(stream(x + start + i, lanes) - by.get(kCentre, i), by, i);
          if (residual) z += stream(residual + start + i, lanes);
          store(y + start + i, act.apply(z), lanes);
        });
      });
    });
  });
}

void abn_gradient_sums(const Shape* shape, const Activation* act, const void* dy, const void* x,
                       const void* y, const void* table, void* sums, bool centre) {
  with_variant(*shape, *act, [&](auto type, auto elu) {
    using T = decltype(type);
    const int64_t channels = shape->channels, size = 3 * channels;
    const auto rows = coefficients_from<T>(table, channels, !x);
    const Backward<T, decltype(elu)::value> pass(dy, x, y, *act);
    std::vector<double> parts(shape->parts * size);
    for_tasks(*shape, Order::kForwards, [&](const Task& task) {
      sum_gradients(pass, rows, *shape, task, &parts[task.part * size]);
    });
    for (int64_t part = 1; part < shape->parts; ++part)
      for (int64_t i = 0; i < size; ++i) parts[i] += parts[part * size + i];
    const double count = static_cast<const Real<T>*>(table)[kTotalCount * channels];
    for (int64_t c = 0; centre && c < channels; ++c)
      parts[channels + c] -= parts[c] * parts[2 * channels + c] / count;
    std::copy_n(parts.data(), size, static_cast<Real<T>*>(sums));
  });
}

void abn_input_gradient(const Shape* shape, const Activation* act, const void* dy, const void* x,
                        const void* y, const void* table_rows, const void* sum_rows, void* dx_out,
                        void* dz_out) {
  with_variant(*shape, *act, [&](auto type, auto elu) {
    using T = decltype(type);
    constexpr bool kElu = decltype(elu)::value;
    const int64_t channels = shape->channels;
    auto *table = static_cast<const Real<T>*>(table_rows), *sums = static_cast<const Real<T>*>(sum_rows);
    T *dx = static_cast<T*>(dx_out), *residual_gradient = static_cast<T*>(dz_out);
    for (T* result : {dx, residual_gradient})
      if (result != x && result != y) expect_to_fill(result, *shape);
    auto rows = coefficients_from<T>(table, channels, !x);
    for (int64_t c = 0; sums && c < channels; ++c) {
      rows[kShift][c] = sums[c] / table[kTotalCount * channels + c];
      rows[kSlope][c] = sums[channels + c] / table[kTotalCount * channels + c];
    }
    for_tasks(*shape, Order::kBackwards, [&](const Task& task) {
      const Backward<T, kElu> pass(dy, x, y, *act);
      for_runs<kCoefficientRows>(*shape, task, rows, [=](
          int64_t start, int64_t length, const auto& by) INLINE_LAMBDA {
        for_vectors<T>(length, [=](int64_t i, auto lanes) INLINE_LAMBDA {
          Vector<T> dz, normalised;
          pass.recover(start, i, lanes, by, dz, normalised);
          if (residual_gradient) store(residual_gradient + start + i, dz, lanes);
          if (sums) dz = dz - by.get(kShift, i) - normalised * by.get(kSlope, i);
          store(dx + start + i, dz * by.get(kScale, i), lanes);
        });
      });
    });
  });
}

}  // extern "C"
