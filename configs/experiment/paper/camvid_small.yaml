# @package _global_
# The paper's experiment in small, for `leanseg compare` on a CPU. Needs data.root.
# Four arms: standard, in-place, and in-place with the saving spent on the batch or on the crop.
defaults:
  - override /preset/base: null # data=custom would choose settings of its own
  - override /model: deeplab_plus
  - override /backbone: resnet18
  - override /data: camvid
data:
  batch: 4
  crop: 192
  workers: 0 # the cores are better spent on the network
  class_uniform: 0.5
  image_scale: 1
loss:
  dice: 1.0
optim:
  lr: 0.0007
  head_multiplier: 3
train:
  steps: 150
  validate_every: 0
compare:
  mode: same_memory
  seeds: [0, 1, 2]
