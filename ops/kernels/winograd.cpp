// The two transforms of Winograd's F(2×2, 3×3) convolution, for channels_last maps.
// ops/winograd.py explains the method, and multiplies the matrices between the transforms.

#include "simd.h"
#include "threads.h"

using namespace leanseg;

namespace {

struct Tiles {
  int64_t dtype, height, width, dilation;
  int64_t down, across;  // tiles in one image
  int64_t first, count;  // those of this call, numbered through the batch
};

// Calls body(tile, image, y, x) with the first of each tile's outputs, which lie a dilation apart.
template <class Body>
void for_tiles(const Tiles& tiles, int64_t channels, Body body) {
  auto start = [d = tiles.dilation](int64_t index) { return index / d * 2 * d + index % d; };
  parallel_for(tiles.count, 4096 / channels + 1, [&](int64_t begin, int64_t end) {
    for (int64_t tile = begin; tile < end; ++tile) {
      int64_t number = tiles.first + tile, row = number / tiles.across;
      body(tile, row / tiles.down, start(row % tiles.down), start(number % tiles.across));
    }
  });
}

// The index of a cell in the batch, or -1 outside the map.
INLINE int64_t cell(const Tiles& tiles, int64_t image, int64_t y, int64_t x) {
  bool inside = y >= 0 && y < tiles.height && x >= 0 && x < tiles.width;
  return inside ? (image * tiles.height + y) * tiles.width + x : -1;
}

template <class T>
void spread(const Tiles& tiles, int64_t channels, const T* from, T* to) {
  using V = Vector<T>;
  const int64_t d = tiles.dilation, plane = tiles.count * channels;
  for_tiles(tiles, channels, [&](int64_t tile, int64_t image, int64_t y, int64_t x) {
    int64_t cells[16];
    for (int i = 0; i < 16; ++i) cells[i] = cell(tiles, image, y + (i / 4 - 1) * d, x + (i % 4 - 1) * d);
    for_vectors<T>(channels, [&](int64_t c, auto lanes) INLINE_LAMBDA {
      auto at = [&](int i) INLINE_LAMBDA {
        return cells[i] < 0 ? V{} : load(from + cells[i] * channels + c, lanes);
      };
      V v[4][4];
#pragma GCC unroll 4
      for (int j = 0; j < 4; ++j) {
        V a = at(j), b = at(4 + j), e = at(8 + j), f = at(12 + j);
        v[0][j] = a - e, v[1][j] = b + e, v[2][j] = e - b, v[3][j] = b - f;
      }
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) {
        T* out = to + 4 * i * plane + tile * channels + c;
        store(out, v[i][0] - v[i][2], lanes);
        store(out + plane, v[i][1] + v[i][2], lanes);
        store(out + 2 * plane, v[i][2] - v[i][1], lanes);
        store(out + 3 * plane, v[i][1] - v[i][3], lanes);
      }
    });
  });
}

template <class T>
void gather(const Tiles& tiles, int64_t channels, const T* from, const Real<T>* bias,
            const T* residual, bool relu, T* to) {
  using V = Vector<T>;
  const int64_t d = tiles.dilation, plane = tiles.count * channels;
  for_tiles(tiles, channels, [&](int64_t tile, int64_t image, int64_t y, int64_t x) {
    int64_t cells[4];
    for (int i = 0; i < 4; ++i) cells[i] = cell(tiles, image, y + i / 2 * d, x + i % 2 * d);
    for_vectors<T>(channels, [&](int64_t c, auto lanes) INLINE_LAMBDA {
      V m[2][4], offset = load(bias + c, lanes);
#pragma GCC unroll 4
      for (int j = 0; j < 4; ++j) {
        const T* in = from + j * plane + tile * channels + c;
        V b = load(in + 4 * plane, lanes), e = load(in + 8 * plane, lanes);
        m[0][j] = load(in, lanes) + b + e, m[1][j] = b - e - load(in + 12 * plane, lanes);
      }
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) {
        if (cells[i] < 0) continue;
        const V* row = m[i / 2];
        V z = offset + (i % 2 ? row[1] - row[2] - row[3] : row[0] + row[1] + row[2]);
        if (residual) z += load(residual + cells[i] * channels + c, lanes);
        store(to + cells[i] * channels + c, relu ? maximum(z, V{}) : z, lanes);
      }
    });
  });
}

}  // namespace

// From a map to 16 matrices of tiles × channels.
extern "C" void winograd_spread(const Tiles* tiles, int64_t channels, const void* from, void* to) {
  with_dtype(tiles->dtype, [&](auto type) {
    using T = decltype(type);
    spread(*tiles, channels, static_cast<const T*>(from), static_cast<T*>(to));
  });
}

// From 16 such matrices to a map, with the bias and any residual added.
extern "C" void winograd_gather(const Tiles* tiles, int64_t channels, const void* from,
                                const void* bias, const void* residual, void* to, bool relu) {
  with_dtype(tiles->dtype, [&](auto type) {
    using T = decltype(type);
    gather(*tiles, channels, static_cast<const T*>(from), static_cast<const Real<T>*>(bias),
           static_cast<const T*>(residual), relu, static_cast<T*>(to));
  });
}
