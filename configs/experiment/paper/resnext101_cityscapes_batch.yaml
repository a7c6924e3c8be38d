# @package _global_
# The central table: in-place, with the saving spent on the batch.
defaults:
  - paper/_recipe
  - override /backbone: resnext101
  - override /data: cityscapes
  - override /bn: inplace
data:
  batch: 7 # unconfirmed: 28 over four GPUs
  crop: 512 # unconfirmed
train:
  epochs: 180 # unconfirmed
