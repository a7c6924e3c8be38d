# @package _global_
# Offline, and minutes on a CPU: a small backbone from scratch, beside its twin.
backbone:
  name: resnet18
model:
  pretrained: false
train:
  steps: 120 # with 80, one run in a few ends before it has learnt the textures
  validate_every: 60
baseline: train
data:
  batch: 16 # with fewer pixels, copies of the weights would hide what the layer saves
