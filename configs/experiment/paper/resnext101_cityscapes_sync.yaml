# @package _global_
# The central table: in-place and synchronised, with the larger crop.
defaults:
  - paper/_recipe
  - override /backbone: resnext101
  - override /data: cityscapes
  - override /bn: inplace_sync
data:
  batch: 4 # unconfirmed: 16 over four GPUs
  crop: 672 # unconfirmed
train:
  epochs: 180 # unconfirmed
