"""Brings what an earlier leanseg stored up to date, as it is read.

What each format version adds:

- Weights, 2: `bands`, `longer_side` and `image_scale`.
- Weights, 3: `antialias`, which is true for an older model with `longer_side`; the training images'
  `levels`, `deep` and `no_data`; val's `uncertainty`; and the run's `precision`.
- Checkpoints, 2: the weight average, and the count for early stopping. They load with
  `weights_only`, and have checksums.

A network that was trained with a margin, or with padding to its stride, stores the key
`trained_with_margin`. Weights without it run as they were trained. A run without `tables/` gets its
tables, and an older comparison keeps its defaults. Older pickles open through `ops/stored.py`.
"""
