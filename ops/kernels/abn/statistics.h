// Batch statistics, their merge, and the risk that decides whether the layer may be inverted.
#pragma once

#include <algorithm>
#include <limits>
#include <vector>

#include "tasks.h"
#include "simd.h"

namespace leanseg {

enum Partial { kCount, kBatchMean, kM2, kLow, kHigh, kPartialRows };
enum Table { kMean, kInvstd, kWeight, kBias, kRisk, kTotalCount };

constexpr double kInfinity = std::numeric_limits<double>::infinity();

struct Activation {
  double elu, slope, inverse_slope, reach, elu_reach, floor;
};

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
void plane_statistics(const T* x, const Shape& shape, const Task& task, bool extremes,
                      Real<T>* partial) {
  using V = Vector<T>;
  Moments moments;
  V low = splat(Real<T>(kInfinity)), high = -low;
  for_plane_blocks(shape, task, [&](int64_t start, int64_t length) INLINE_LAMBDA {
    V pivot = splat(load(x + start, 1)[0]), sum{}, squares{};
    for_vectors<T>(length, [&](int64_t i, auto lanes) INLINE_LAMBDA {
      V value = pad(stream(x + start + i, lanes), pivot, lanes), centred = value - pivot;
      sum += centred;
      squares += centred * centred;
      if (extremes) low = minimum(low, value), high = maximum(high, value);
    });
    moments.merge_block(length, pivot[0], sum_lanes(sum), sum_lanes(squares));
  });
  for (int lane = 1; extremes && lane < kLanes<T>; ++lane) {
    low[0] = minimum(low[0], low[lane]);
    high[0] = maximum(high[0], high[lane]);
  }
  double rows[] = {moments.count, moments.mean, moments.m2, low[0], high[0]};
  for (int row = 0; row < kPartialRows; ++row) partial[row * shape.channels + task.channel] = rows[row];
}

template <class T>
void row_statistics(const T* x, const Shape& shape, const Task& task, bool extremes,
                    Real<T>* partial) {
  using V = Vector<T>;
  enum { kPivot, kSum, kSquares, kMin, kMax, kRows };
  const int64_t channels = shape.channels;
  Rows<T> block(kRows, channels);
  std::fill_n(block[kMin], channels, kInfinity);
  std::fill_n(block[kMax], channels, -kInfinity);
  std::vector<double> totals(2 * channels);
  double *means = totals.data(), *m2 = means + channels;
  for (int64_t first = task.begin; first < task.end; first += kBlockRows) {
    int64_t size = std::min(kBlockRows, task.end - first);
    for_vectors<T>(channels, [&](int64_t c, auto lanes) INLINE_LAMBDA {
      store(block[kPivot] + c, load(x + first * channels + c, lanes));
      for (int row : {kSum, kSquares}) store(block[row] + c, V{});
    });
    const auto sums = block.view();
    for (int64_t start = first * channels; start < (first + size) * channels; start += channels) {
      for_vectors<T>(channels, [=](int64_t c, auto lanes) INLINE_LAMBDA {
        V value = stream(x + start + c, lanes), centred = value - sums.get(kPivot, c);
        sums.add(kSum, c, centred);
        sums.add(kSquares, c, centred * centred);
        if (extremes) sums.set(kMin, c, minimum(sums.get(kMin, c), value));
        if (extremes) sums.set(kMax, c, maximum(sums.get(kMax, c), value));
      });
    }
    double seen = first - task.begin;
    for (int64_t c = 0; c < channels; ++c) {
      Moments moments{seen, means[c], m2[c]};
      moments.merge_block(size, block[kPivot][c], block[kSum][c], block[kSquares][c]);
      means[c] = moments.mean;
      m2[c] = moments.m2;
    }
  }
  std::fill_n(partial + kCount * channels, channels, task.end - task.begin);
  std::copy(totals.begin(), totals.end(), partial + kBatchMean * channels);
  std::copy_n(block[kMin], channels, partial + kLow * channels);
  std::copy_n(block[kMax], channels, partial + kHigh * channels);
}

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
      }
      for (int64_t c = 0; extremes && c < channels; ++c) {
        total(kHigh)[c] = std::max<double>(total(kHigh)[c], own(kHigh)[c]);
        total(kLow)[c] = std::min<double>(total(kLow)[c], own(kLow)[c]);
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
  for (int64_t c = 0; c < channels; ++c)
    risk[c] = std::max(std::abs(at(kBias, c)), act.floor) / (signal(c) * act.reach);
  for (int64_t c = 0; act.elu && c < channels; ++c) {
    auto scaled = [=](int row) { return at(kWeight, c) * at(kInvstd, c) * (total(row, c) - at(kMean, c)); };
    double lowest = std::min(scaled(kLow), scaled(kHigh)) + at(kBias, c);
    risk[c] = std::max<R>(risk[c], std::exp(-lowest) / (std::min(signal(c), 1.0) * act.elu_reach));
  }
}

}  // namespace leanseg
