// The affine step and the activation, their inverse, and the gradient sums.
#pragma once

#include <algorithm>
#include <vector>

#include "statistics.h"
#include "tasks.h"
#include "simd.h"

namespace leanseg {

// The table, with what follows from it.
template <class T>
Rows<T> coefficients_from(const Real<T>* table, int64_t channels, const int32_t* slots) {
  Rows<T> rows(kCoefficientRows, channels);
  for (int row = kMean; row <= kBias; ++row) std::copy_n(table + row * channels, channels, rows[row]);
  for (int64_t c = 0; c < channels; c += kLanes<T>) {
    Vector<T> weight = load(rows[kWeight] + c), gain = load(rows[kGain] + c);
    store(rows[kScale] + c, weight * gain);
    store(rows[kInverseWeight] + c, (weight == 0) | (gain == 0) ? Vector<T>{} : 1 / weight);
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
      normalised = is_kept ? centred * by.get(kGain, i) : normalised;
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

}  // namespace leanseg
