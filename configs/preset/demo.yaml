# @package _global_
# Offline, and minutes on a CPU: a small backbone from scratch, beside its twin.
backbone:
  name: resnet18
model:
  pretrained: false
  output_stride: 8
train:
  steps: 150
baseline: train
