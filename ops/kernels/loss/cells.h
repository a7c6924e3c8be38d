// How the fused loss's kernels walk memory. loss/backends/interface.py defines the cells.
//
// A task is one row of cells of one image. A vector's lanes are neighbouring cells, so that a
// softmax runs down the classes with nothing across lanes, for 2 classes as for 150.
#pragma once

#include <algorithm>
#include <vector>

#include "simd.h"

namespace leanseg {

// Mirrors `Call` in loss/backends/cpu_backend.py.
struct Call {
  const void* logits;
  void* labels;
  const void* table;
  void* gradient;
  double* sums;
  int64_t dtype, label_bytes, ignore;
  int64_t batch, classes, height, width, full_height, full_width;
  int64_t strides[4], gradient_strides[4];
  double exponent, least_odds;
};

template <class R> constexpr R kLeastLogit = R(-1e36);  // interface.py's LEAST_LOGIT

// Cells are numbered from 0 here: cell q lies between logits q - 1 and q.
struct Axis {
  int64_t size, full;

  int64_t logit(int64_t q) const { return std::clamp<int64_t>(q - 1, 0, size - 1); }
  int64_t most_pixels() const { return (full + size - 1) / size; }
  int64_t first_pixel(int64_t q) const {
    return std::clamp<int64_t>((full * (2 * q - 1) + size - 1) / (2 * size), 0, full);
  }
  // Of the cell's second logit.
  double weight(int64_t q, int64_t pixel) const {
    return double((2 * pixel + 1) * size - full * (2 * q - 1)) / double(2 * full);
  }
};

// Zeroed vectors, whose lanes can also be reached as one array.
template <class R>
class Vectors {
 public:
  explicit Vectors(int64_t count) : blocks_(count) {}
  INLINE Vector<R>& operator[](int64_t index) { return blocks_[index].vector; }
  INLINE R* lanes(int64_t index = 0) { return reinterpret_cast<R*>(blocks_.data() + index); }
  void clear() { std::fill(blocks_.begin(), blocks_.end(), Block{}); }

 private:
  struct alignas(kVectorBytes) Block { Vector<R> vector; };
  std::vector<Block> blocks_;
};

// The pixels across a row of cells. The i-th pixels of a vector of cells are a `column`.
template <class R>
struct Columns {
  const int64_t vectors, wide;
  std::vector<int64_t> pixel;  // [vectors][wide][lanes], or -1 where a cell has fewer
  std::vector<R> weight;

  explicit Columns(Axis axis)
      : vectors(axis.size / kLanes<R> + 1),
        wide(axis.most_pixels()),
        pixel(vectors * wide * kLanes<R>, -1),
        weight(pixel.size()) {
    for (int64_t q = 0; q <= axis.size; ++q) {
      const int64_t first = axis.first_pixel(q), end = axis.first_pixel(q + 1);
      for (int64_t x = first; x < end; ++x) {
        const int64_t at = (q / kLanes<R> * wide + x - first) * kLanes<R> + q % kLanes<R>;
        pixel[at] = x;
        weight[at] = axis.weight(q, x);
      }
    }
  }
};

// One row of logits as [classes][vectors + 1], with the outermost two repeated.
template <class R>
void read_row(const Call& call, int64_t image, int64_t row, int64_t vectors, Vectors<R>& planes) {
  with_dtype(call.dtype, [&](auto zero) {
    using T = decltype(zero);
    if constexpr (std::is_same_v<Real<T>, R>) {
      const int64_t width = call.width, step = call.strides[3];
      const T* from = static_cast<const T*>(call.logits) + image * call.strides[0];
      from += row * call.strides[2];
      std::vector<T> line((vectors + 1) * kLanes<R>);
      for (int64_t c = 0; c < call.classes; ++c, from += call.strides[1]) {
        for (int64_t x = 0; x < width; ++x) line[x + 1] = from[x * step];
        line[0] = line[1], line[width + 1] = line[width];
        for (int64_t v = 0; v <= vectors; ++v)
          planes[c * (vectors + 1) + v] = maximum(load(&line[v * kLanes<R>]), splat(kLeastLogit<R>));
      }
    }
  });
}

// Adds the gradients of the cells' left and right corners, each [classes][vectors], to one row.
template <class R>
void add_to_row(const Call& call, int64_t image, int64_t row, int64_t vectors, Vectors<R>& lefts,
                Vectors<R>& rights) {
  const int64_t* strides = call.gradient_strides;
  const int64_t width = call.width, step = strides[3];
  R* to = static_cast<R*>(call.gradient) + image * strides[0] + row * strides[2];
  for (int64_t c = 0; c < call.classes; ++c, to += strides[1]) {
    R *left = lefts.lanes(c * vectors), *right = rights.lanes(c * vectors);
    right[0] += left[0], left[width] += right[width];  // the repeated logits
    for (int64_t x = 0; x < width; ++x) to[x * step] += right[x] + left[x + 1];
  }
  lefts.clear(), rights.clear();
}

// Calls body(lane, j, label) for `tall` rows from `top` of a column, where it has pixels.
template <class R, class Body>
INLINE void for_labels(const Call& call, int64_t image, int64_t top, int64_t tall,
                       const int64_t* pixel, Body body) {
  const int64_t width = call.full_width, start = (image * call.full_height + top) * width;
  auto walk = [&](auto* labels) INLINE_LAMBDA {
    for (int lane = 0; lane < kLanes<R>; ++lane) {
      if (pixel[lane] < 0) continue;
      auto* at = labels + start + pixel[lane];
      for (int64_t j = 0; j < tall; ++j) body(lane, j, at[j * width]);
    }
  };
  if (call.label_bytes == 1) walk(static_cast<uint8_t*>(call.labels));
  else walk(static_cast<int64_t*>(call.labels));
}

}  // namespace leanseg
