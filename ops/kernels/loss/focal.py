"""One tile of the focal loss in Triton. loss/backends/interface.py has the formulas."""

from typing import Any

import triton.language as tl

from leanseg.ops.runtime.triton_launch import inline


@inline
def focal_terms(
    z: tl.tensor,  # [CLASSES, CELLS], 0 in padding lanes and where the pixel does not count
    own: tl.tensor,  # the label's lane
    other: tl.tensor,  # the other classes' lanes
    soft: tl.tensor,
    counted: tl.tensor,  # [1, CELLS], as are the next two
    hard: tl.tensor,
    soft_sum: tl.tensor,
    exponent: tl.tensor,
    least_odds: tl.tensor,
) -> Any:
    """The pixels' losses, which of them are kept, and the gradient by `z`."""
    z -= tl.max(tl.where(other, z, float("-inf")), 0, keep_dims=True)
    e = tl.exp(tl.where(other, z, float("-inf")))
    rest = tl.sum(e, 0, keep_dims=True)
    log_rest = tl.log(rest)
    odds = log_rest - tl.sum(tl.where(own, z, 0.0), 0, keep_dims=True)

    likely = odds < 0
    lesser = tl.exp(-tl.abs(odds))
    total = 1 + lesser
    inverse = 1 / total
    log_total = tl.log(total) - ((total - 1) - lesser) * inverse  # log1p(lesser)
    p = tl.where(likely, inverse, lesser * inverse)
    q = tl.where(likely, lesser * inverse, inverse)
    minus_log_p = tl.where(likely, log_total, log_total + odds)
    minus_log_q = tl.where(likely, log_total - odds, log_total)

    kept = counted & ~(odds <= least_odds)
    factor = tl.where(kept, tl.exp(-exponent * minus_log_q), 0.0)
    smooth = soft_sum * (log_rest + minus_log_q) - tl.sum(soft * z, 0, keep_dims=True)
    loss = factor * (hard * minus_log_p + smooth)
    push = factor * q * (hard + soft_sum) + exponent * p * loss
    return loss, kept, tl.where(own, factor * soft_sum - push, e * (push / rest)) - factor * soft
