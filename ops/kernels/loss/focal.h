// What the focal loss works out once a pixel. loss/backends/interface.py has the formulas.
#pragma once

#include "simd.h"

namespace leanseg {

// The logarithms below which a value is dropped or raised. Products of smaller ones would end as
// subnormals, which are slow here and in the network's backward pass.
template <class R> constexpr R kLeastFactor = sizeof(R) == 4 ? -40 : -350;
template <class R> constexpr R kLeastShare = sizeof(R) == 4 ? -30 : -300;

template <class R>
struct FocalTerms {
  using V = Vector<R>;

  V p, minus_log_q;
  V factor;                // q^γ
  V factor_q, factor_log;  // times q, and times −log p: both fade as q^(γ+1)

  INLINE FocalTerms(V odds, R exponent) {
    const auto likely = odds < R(0);
    const V lesser = exp_or_zero(likely ? odds : -odds), total = R(1) + lesser;
    const V inverse = R(1) / total;
    const V log_total = log(total) - ((total - R(1)) - lesser) * inverse;  // log1p(lesser)
    p = likely ? inverse : lesser * inverse;
    minus_log_q = likely ? log_total - odds : log_total;
    factor = exp_or_zero(-exponent * minus_log_q);
    const V fading = -(exponent + R(1)) * minus_log_q < kLeastFactor<R> ? V{} : factor;
    factor_q = fading * (likely ? lesser * inverse : inverse);
    factor_log = fading * (likely ? log_total : log_total + odds);
  }

 private:
  static INLINE V exp_or_zero(V x) {
    return x < kLeastFactor<R> ? V{} : exp(maximum(x, splat(kLeastFactor<R>)));
  }
};

}  // namespace leanseg
