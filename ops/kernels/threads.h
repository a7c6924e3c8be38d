// Runs loops on torch's own thread pool, without torch's headers.
#pragma once

#include <cstdint>

namespace leanseg {

using RangeFunction = void (*)(int64_t begin, int64_t end, void* context);
using ParallelFor = int32_t (*)(int64_t, int64_t, int64_t grain, RangeFunction, void*);

static ParallelFor torch_parallel_for = nullptr;

// Calls body(begin, end) on ranges that cover [0, count). Up to `grain` items stay on this thread.
template <class Body>
void parallel_for(int64_t count, int64_t grain, Body body) {
  if (count <= grain) return body(int64_t{0}, count);
  RangeFunction call = [](int64_t begin, int64_t end, void* context) {
    (*static_cast<Body*>(context))(begin, end);
  };
  torch_parallel_for(0, count, grain, call, &body);
}

}  // namespace leanseg

extern "C" void set_parallel_for(leanseg::ParallelFor function) {
  leanseg::torch_parallel_for = function;
}
