# @package _global_
# One of the best runs. That it used the synchronised norm is unconfirmed.
defaults:
  - paper/_recipe
  - override /backbone: resnext152
  - override /data: cityscapes
  - override /bn: inplace_sync
data:
  batch: 3 # unconfirmed: 12 over four GPUs
  crop: 680 # unconfirmed
  class_uniform: 1.0 # unconfirmed for this run
train:
  epochs: 360 # unconfirmed
