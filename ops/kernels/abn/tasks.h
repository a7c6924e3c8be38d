// How the layer's kernels walk memory, in both layouts.
//
// A run is a stretch of consecutive values: one channel's plane in NCHW, where the coefficients
// are the same in every lane, or one pixel's channels in channels_last, where they differ.
#pragma once

#include <algorithm>
#include <vector>

#include "simd.h"
#include "threads.h"

namespace leanseg {

// Sums stay in single precision for one block, and are then merged in double precision.
constexpr int64_t kBlockRows = 128, kBlockValues = 2048;
constexpr int64_t kValuesWorthAThread = 32768;

struct Shape {
  int64_t dtype, outer, channels, inner;
  int64_t parts;  // ranges of `outer`, each with sums of its own

  bool planar() const { return inner > 1; }
  int64_t size() const { return outer * channels * inner; }
  int64_t start(int64_t index, int64_t channel) const { return (index * channels + channel) * inner; }
};

// One part's range of `outer`: all its channels, or a single one if the shape is planar.
struct Task {
  int64_t part, begin, end, channel;
};

// A second pass runs backwards, so that it starts on what the first pass left in the cache.
// It steps back by long stretches and reads each one forwards, which prefetching needs.
enum class Order { kForwards, kBackwards };

template <class Body>
void for_tasks(const Shape& shape, Order order, Body body) {
  const int64_t per_part = shape.planar() ? shape.channels : 1, count = shape.parts * per_part;
  const int64_t grain = std::max<int64_t>(kValuesWorthAThread * count / shape.size(), 1);
  parallel_for(count, grain, [&](int64_t begin, int64_t end) {
    const int64_t stretch = 4 * grain, stretches = (end - begin + stretch - 1) / stretch;
    for (int64_t step = 0; step < stretches; ++step) {
      int64_t first = begin + stretch * (order == Order::kForwards ? step : stretches - 1 - step);
      for (int64_t index = first; index < std::min(first + stretch, end); ++index) {
        int64_t part = index / per_part;
        body(Task{part, shape.outer * part / shape.parts, shape.outer * (part + 1) / shape.parts,
                  index % per_part});
      }
    }
  });
}

// Loads from a full-size tensor. The hardware's own prefetching stops at every page boundary.
template <class T, class Lanes>
INLINE Vector<T> stream(const T* from, Lanes lanes) {
  __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(from) + 2048));
  return load(from, lanes);
}

// Calls body(start, length) on each block of a planar task.
template <class Body>
INLINE void for_plane_blocks(const Shape& shape, const Task& task, Body body) {
  for (int64_t outer = task.begin; outer < task.end; ++outer)
    for (int64_t i = 0; i < shape.inner; i += kBlockValues)
      body(shape.start(outer, task.channel) + i, std::min(kBlockValues, shape.inner - i));
}

// Rows of per-channel numbers: zeroed, aligned, and padded to whole vectors.
template <class T>
class Rows {
 public:
  struct View {
    Real<T>* data;
    int64_t stride;

    INLINE Vector<T> get(int row, int64_t c) const { return load(data + row * stride + c); }
    INLINE void set(int row, int64_t c, Vector<T> value) const { store(data + row * stride + c, value); }
    INLINE void add(int row, int64_t c, Vector<T> value) const { set(row, c, get(row, c) + value); }
  };

  // The spare vector keeps the rows of a power-of-two width out of each other's cache sets.
  Rows(int rows, int64_t channels) : width_(channels / kLanes<T> + 1), blocks_(rows * width_) {}

  Real<T>* operator[](int row) const { return view().data + row * view().stride; }
  View view() const { return {blocks_.data()->values, width_ * kLanes<T>}; }

 private:
  struct alignas(kVectorBytes) Block { Real<T> values[kLanes<T>]; };
  int64_t width_;
  mutable std::vector<Block> blocks_;
};

// One channel's column of `Rows`, in every lane.
template <class T, int kRows>
struct Broadcast {
  Real<T> values[kRows];

  Broadcast(const Rows<T>& rows, int64_t channel) {
    for (int row = 0; row < kRows; ++row) values[row] = rows[row][channel];
  }
  INLINE Vector<T> get(int row, int64_t) const { return splat(values[row]); }
};

// Calls body(start, length, coefficients) on each run of a task.
template <int kRows, class T, class Body>
INLINE void for_runs(const Shape shape, const Task task, const Rows<T>& rows, Body body) {
  if (shape.planar()) {
    const Broadcast<T, kRows> column(rows, task.channel);
    for (int64_t outer = task.begin; outer < task.end; ++outer)
      body(shape.start(outer, task.channel), shape.inner, column);
  } else {
    const auto view = rows.view();
    for (int64_t outer = task.begin; outer < task.end; ++outer)
      body(outer * shape.channels, shape.channels, view);
  }
}

}  // namespace leanseg
