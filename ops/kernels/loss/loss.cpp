// The fused loss on CPUs. loss/backends/interface.py says what each entry point computes.
//
// The result is the same for any number of threads: each row of cells has sums of its own, and
// rows that share logits add to their gradient in two separate rounds.
#include <new>

#include "cells.h"
#include "focal.h"
#include "threads.h"

namespace leanseg {
namespace {

enum Job { kCrossEntropy, kFocal, kDiceSums, kDiceGradient, kArgmax };

constexpr int64_t kValuesWorthAThread = 65536;

// One thread's work space.
template <class R, Job job>
class Worker {
  using V = Vector<R>;
  static constexpr bool kWeighted = job == kCrossEntropy || job == kFocal;
  static constexpr int kTableWidth = kWeighted ? 3 : 2;

  const Call& call;
  const Columns<R>& columns;
  const Axis down{call.height, call.full_height};
  const R* const table = static_cast<const R*>(call.table);
  const int64_t classes = call.classes, vectors = columns.vectors, most = down.most_pixels();
  const int64_t corners = call.gradient ? classes * vectors : 0;

  Vectors<R> above{classes * (vectors + 1)}, below{classes * (vectors + 1)};
  Vectors<R> d00{corners}, d01{corners}, d10{corners}, d11{corners};
  // By class. In a column, a pixel's logits are upper + fy·rise.
  Vectors<R> upper{classes}, rise{classes}, powers{classes}, d_both{classes}, d_lower{classes};
  Vectors<R> dice{job == kDiceSums ? 3 * classes : 0};
  // By a column's row: the label, or -1 if it does not count; and its entries in the table.
  Vectors<R> owns{most}, firsts{most}, thirds{most};
  std::vector<R> fys = std::vector<R>(most);
  R shared_sum = 0;

 public:
  Worker(const Call& call, const Columns<R>& columns) : call(call), columns(columns) {
    if (kWeighted)
      for (int64_t c = 0; c < classes; ++c) shared_sum += table[3 * c + 1];
  }

  void run(int64_t image, int64_t q, double* sums) {
    const int64_t top = down.first_pixel(q), tall = down.first_pixel(q + 1) - top;
    if (tall == 0) return;
    for (int64_t j = 0; j < tall; ++j) fys[j] = down.weight(q, top + j);
    read_row(call, image, down.logit(q), vectors, above);
    read_row(call, image, down.logit(q + 1), vectors, below);

    for (int64_t column = 0; column < vectors * columns.wide; ++column) {
      const int64_t v = column / columns.wide, *pixel = &columns.pixel[column * kLanes<R>];
      if (*std::max_element(pixel, pixel + kLanes<R>) < 0) continue;
      const V fx = load(&columns.weight[column * kLanes<R>]);
      interpolate(v, fx);
      if constexpr (job == kArgmax) {
        for (int64_t j = 0; j < tall; ++j) owns[j] = argmax(fys[j]);
        for_labels<R>(call, image, top, tall, pixel, [&](int lane, int64_t j, auto& label) {
          label = int32_t(owns.lanes(j)[lane]);
        });
      } else {
        const int64_t bad = read_labels(image, top, tall, pixel);
        V loss{}, weight{}, kept{};
        for (int64_t j = 0; j < tall; ++j) {
          if constexpr (job == kFocal) loss += focal(fys[j], owns[j], firsts[j], thirds[j], kept);
          else loss += score(fys[j], owns[j], firsts[j]);
          weight += thirds[j];
        }
        if (kWeighted) sums[0] += sum_lanes(loss), sums[1] += sum_lanes(weight), sums[2] += bad;
        if (job == kFocal) sums[3] += sum_lanes(kept);
        if (job == kDiceSums) sums[3 * classes] += bad;
        if (call.gradient) spread(v, fx);
      }
    }

    if (job == kDiceSums) {
      for (int64_t k = 0; k < 3 * classes; ++k) sums[k] = sum_lanes(dice[k]);
      dice.clear();
    }
    if (call.gradient) {
      add_to_row(call, image, down.logit(q), vectors, d00, d01);
      add_to_row(call, image, down.logit(q + 1), vectors, d10, d11);
    }
  }

 private:
  INLINE void interpolate(int64_t v, V fx) {
    for (int64_t c = 0, at = v; c < classes; ++c, at += vectors + 1) {
      const V first = above[at] + fx * (load(above.lanes(at) + 1) - above[at]);
      upper[c] = first;
      rise[c] = below[at] + fx * (load(below.lanes(at) + 1) - below[at]) - first;
    }
  }

  INLINE void spread(int64_t v, V fx) {
    for (int64_t c = 0, at = v; c < classes; ++c, at += vectors) {
      const V lower = d_lower[c], higher = d_both[c] - lower;
      d00[at] += (R(1) - fx) * higher, d01[at] += fx * higher;
      d10[at] += (R(1) - fx) * lower, d11[at] += fx * lower;
      d_both[c] = d_lower[c] = V{};
    }
  }

  // Returns the number of bad labels.
  INLINE int64_t read_labels(int64_t image, int64_t top, int64_t tall, const int64_t* pixel) {
    for (int64_t j = 0; j < tall; ++j) owns[j] = splat(R(-1)), firsts[j] = thirds[j] = V{};
    int64_t bad = 0;
    for_labels<R>(call, image, top, tall, pixel, [&](int lane, int64_t j, int64_t label) {
      if (label == call.ignore) return;
      if (label < 0 || label >= classes) return void(++bad);
      owns.lanes(j)[lane] = R(label);
      if (job != kDiceSums) firsts.lanes(j)[lane] = table[kTableWidth * label];
      if (kWeighted) thirds.lanes(j)[lane] = table[3 * label + 2];
    });
    return bad;
  }

  INLINE V argmax(R fy) {
    V best = upper[0] + fy * rise[0], label{}, id{};
    for (int64_t c = 1; c < classes; ++c) {
      const V z = upper[c] + fy * rise[c];
      id += R(1);
      label = z > best ? id : label;
      best = maximum(best, z);
    }
    return label;
  }

  // One vector of pixels: adds to the gradient or the Dice sums, and returns the cross-entropy.
  INLINE V score(R fy, V own, V first) {
    V peak = powers[0] = upper[0] + fy * rise[0];
    for (int64_t c = 1; c < classes; ++c) peak = maximum(peak, powers[c] = upper[c] + fy * rise[c]);

    // Smaller powers change no sum, but would end as subnormals, which are slow from here on.
    const V floor = splat(R(sizeof(R) == 4 ? -55 : -600));
    V total{}, at_label{}, shared{}, id{};
    for (int64_t c = 0; c < classes; ++c, id += R(1)) {
      const V z = powers[c] - peak, power = exp(maximum(z, floor));
      powers[c] = power;
      total += power;
      if (job == kDiceSums) continue;
      const V read = job == kCrossEntropy ? z : power;
      at_label = own == id ? read : at_label;
      shared += table[kTableWidth * c + 1] * read;
    }

    const V counted = own >= R(0) ? splat(R(1)) : V{}, inverse = counted / total;
    id = V{};
    if constexpr (job == kDiceSums) {
      for (int64_t c = 0; c < classes; ++c, id += R(1)) {
        const V p = powers[c] * inverse;
        dice[3 * c] += own == id ? p : V{};
        dice[3 * c + 1] += p;
        dice[3 * c + 2] += own == id ? counted : V{};
      }
    } else if (call.gradient) {
      const V scale = (first + shared_sum) * inverse, mean = (first * at_label + shared) * inverse;
      for (int64_t c = 0; c < classes; ++c, id += R(1)) {
        const V wish = (own == id ? first : V{}) + table[kTableWidth * c + 1] * counted;
        const V dz = job == kCrossEntropy ? powers[c] * scale - wish
                                          : powers[c] * inverse * (wish - mean);
        d_both[c] += dz;
        d_lower[c] += fy * dz;
      }
    }
    if (job != kCrossEntropy) return V{};
    return own >= R(0) ? (first + shared_sum) * log(total) - first * at_label - shared : V{};
  }

  // One vector of pixels: adds to the gradient and to the kept weight, and returns the focal loss.
  INLINE V focal(R fy, V own, V hard, V weight, V& kept_weight) {
    V peak = splat(R(-INFINITY)), id{};  // of the other classes
    for (int64_t c = 0; c < classes; ++c, id += R(1)) {
      powers[c] = upper[c] + fy * rise[c];
      peak = own == id ? peak : maximum(peak, powers[c]);
    }

    V rest{}, at_label{}, shared{};
    id = V{};
    for (int64_t c = 0; c < classes; ++c, id += R(1)) {
      const V z = powers[c] - peak;
      const V power = exp(maximum(own == id ? V{} : z, splat(kLeastShare<R>)));
      rest += powers[c] = own == id ? V{} : power;
      at_label = own == id ? z : at_label;
      shared += table[3 * c + 1] * z;
    }

    const R exponent = call.exponent;
    const V log_rest = log(rest), odds = log_rest - at_label;
    const FocalTerms<R> terms(odds, exponent);
    const V kept = (own < R(0)) | (odds <= R(call.least_odds)) ? V{} : splat(R(1));
    const V factor = kept * terms.factor;
    const V smooth = shared_sum * (log_rest + terms.minus_log_q) - shared;
    const V loss = own >= R(0) ? kept * hard * terms.factor_log + factor * smooth : V{};
    kept_weight += kept * weight;
    if (call.gradient) {
      const V push = kept * terms.factor_q * (hard + shared_sum) + exponent * terms.p * loss;
      const V at_own = factor * shared_sum - push, scale = push / rest;
      id = V{};
      for (int64_t c = 0; c < classes; ++c, id += R(1)) {
        const V dz = (own == id ? at_own : powers[c] * scale) - table[3 * c + 1] * factor;
        d_both[c] += dz;
        d_lower[c] += fy * dz;
      }
    }
    return loss;
  }
};

// Returns false if memory ran out.
template <class R, Job job>
bool run_as(const Call& call) {
  const Columns<R> columns(Axis{call.width, call.full_width});
  const int64_t rows = call.height + 1, rounds = call.gradient ? 2 : 1;
  const int64_t width = job == kCrossEntropy ? 3
                        : job == kFocal      ? 4
                        : job == kDiceSums   ? 3 * call.classes + 1
                                             : 0;
  const int64_t values = call.classes * call.full_width * call.full_height / rows + 1;
  std::vector<double> sums(call.batch * rows * width);
  std::vector<char> done(call.batch * rows);
  for (int64_t round = 0; round < rounds; ++round) {
    const int64_t count = (rows - round + rounds - 1) / rounds;
    parallel_for(call.batch * count, kValuesWorthAThread / values + 1, [&](int64_t begin, int64_t end) {
      try {
        Worker<R, job> worker(call, columns);
        for (int64_t task = begin; task < end; ++task) {
          const int64_t image = task / count, q = round + task % count * rounds;
          worker.run(image, q, sums.data() + (image * rows + q) * width);
          done[image * rows + q] = true;
        }
      } catch (const std::bad_alloc&) {  // must not unwind through torch; `done` tells
      }
    });
  }
  for (int64_t row = 0; row < call.batch * rows; ++row)
    for (int64_t k = 0; k < width; ++k) call.sums[k] += sums[row * width + k];
  return std::count(done.begin(), done.end(), false) == 0;
}

template <Job job>
bool run(const Call& call) {
  try {
    return call.dtype == 1 ? run_as<double, job>(call) : run_as<float, job>(call);
  } catch (const std::bad_alloc&) {
    return false;
  }
}

}  // namespace

extern "C" {
int cross_entropy(const Call* call) { return run<kCrossEntropy>(*call); }
int focal(const Call* call) { return run<kFocal>(*call); }
int dice_sums(const Call* call) { return run<kDiceSums>(*call); }
int dice_gradient(const Call* call) { return run<kDiceGradient>(*call); }
int argmax(const Call* call) { return run<kArgmax>(*call); }
}

}  // namespace leanseg
