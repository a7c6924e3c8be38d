// The affine step and the activation, their inverse, and the gradient sums.
#pragma once

#include <algorithm>
#include <vector>

#include "statistics.h"
#include "tasks.h"
#include "simd.h"

namespace leanseg {

// Rows of per-channel coefficients. x̂ = (source − centre)·factor, where the source is x, or
// act⁻¹(y) when inverting. z = (x − centre)·scale + offset.
enum Coefficient { kCentre, kFactor, kScale, kOffset, kShift, kSlope, kCoefficientRows };

template <class T>
Rows<T> coefficients_from(const void* table, int64_t channels, bool inverting) {
  auto row = [=](int index) { return static_cast<const Real<T>*>(table) + index * channels; };
  Rows<T> rows(kCoefficientRows, channels);
  std::copy_n(row(inverting ? kBias : kMean), channels, rows[kCentre]);
  std::copy_n(row(kBias), channels, rows[kOffset]);
  for_vectors<T>(channels, [&](int64_t c, auto lanes) INLINE_LAMBDA {
    Vector<T> weight = load(row(kWeight) + c, lanes), invstd = load(row(kInvstd) + c, lanes);
    store(rows[kScale] + c, weight * invstd, lanes);
    store(rows[kFactor] + c, inverting ? 1 / weight : invstd, lanes);
  });
  return rows;
}

// z without the residual. Backward must find the signs that forward found, so both come here.
template <class V, class Coefficients>
INLINE V affine(V centred, const Coefficients& by, int64_t i) {
  return centred * by.get(kScale, i) + by.get(kOffset, i);
}

// Calls body(T{}, elu), where `elu` is a constant: the loops without ELU fit in the registers.
template <class Body>
void with_variant(const Shape& shape, const Activation& act, Body body) {
  with_dtype(shape.dtype, [&](auto type) {
    act.elu ? body(type, std::true_type{}) : body(type, std::false_type{});
  });
}

template <class T, bool kElu>
struct Nonlinearity {
  using V = Vector<T>;
  bool relu;
  V slope, inverse_slope;

  explicit Nonlinearity(const Activation& act)
      : relu(act.slope == 0), slope(splat(Real<T>(act.slope))),
        inverse_slope(splat(Real<T>(act.inverse_slope))) {}

  INLINE V apply(V z) const {
    if (kElu) return z > 0 ? z : expm1(minimum(z, V{})) * slope;
    if (relu) return maximum(z, V{});
    return z > 0 ? z : z * slope;
  }

  INLINE V invert(V y) const {
    V scaled = y * inverse_slope;
    return y > 0 ? y : kElu ? log(scaled + 1) : scaled;
  }

  // dz, where `sign` is y, or else z.
  INLINE V gradient(V dy, V sign, bool is_y) const {
    if (kElu) return sign > 0 ? dy : dy * (is_y ? sign + slope : exp(minimum(sign, V{})) * slope);
    if (relu) return sign > 0 ? dy : V{};  // 0 even where dy is infinite, as for stock ReLU
    return sign > 0 ? dy : dy * slope;
  }
};

template <class T, bool kElu>
struct Backward {
  using V = Vector<T>;
  const T *dy, *x, *y;  // x or y may be null
  Nonlinearity<T, kElu> act;

  Backward(const void* dy, const void* x, const void* y, const Activation& act)
      : dy(static_cast<const T*>(dy)), x(static_cast<const T*>(x)), y(static_cast<const T*>(y)),
        act(act) {}

  // dz and x̂ for one vector of a run.
  template <class Coefficients, class Lanes>
  INLINE void recover(int64_t start, int64_t i, Lanes lanes, const Coefficients& by, V& dz,
                      V& normalised) const {
    V output = y ? stream(y + start + i, lanes) : V{};
    V centred = (x ? stream(x + start + i, lanes) : act.invert(output)) - by.get(kCentre, i);
    normalised = centred * by.get(kFactor, i);
    dz = act.gradient(stream(dy + start + i, lanes), y ? output : affine(centred, by, i), y);
  }
};

// Adds to `sums`, which is [3, C] and belongs to the task's part.
template <class T, bool kElu>
void sum_gradients(const Backward<T, kElu> pass, const Rows<T>& coefficients, const Shape& shape,
                   const Task& task, double* sums) {
  using V = Vector<T>;
  const int64_t channels = shape.channels;
  if (shape.planar()) {
    const Broadcast<T, kCoefficientRows> by(coefficients, task.channel);
    for_plane_blocks(shape, task, [&](int64_t start, int64_t length) INLINE_LAMBDA {
      V sum{}, dot{}, bias{};
      for_vectors<T>(length, [&](int64_t i, auto lanes) INLINE_LAMBDA {
        V dz, normalised;
        pass.recover(start, i, lanes, by, dz, normalised);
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
  const auto by = coefficients.view(), partial = block.view();
  for (int64_t first = task.begin; first < task.end; first += kBlockRows) {
    for (int64_t row = first; row < std::min(first + kBlockRows, task.end); ++row) {
      for_vectors<T>(channels, [=](int64_t c, auto lanes) INLINE_LAMBDA {
        V dz, normalised;
        pass.recover(row * channels, c, lanes, by, dz, normalised);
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
