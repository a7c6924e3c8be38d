# @package _global_
# The central table: in-place, with the saving spent on the batch.
defaults:
  - paper/_recipe
  - override /backbone: resnext101
  - override /data: coco_stuff
  - override /bn: inplace
data:
  batch: 6 # unconfirmed: 24 over four GPUs
  crop: 480 # unconfirmed
train:
  epochs: 30 # unconfirmed
