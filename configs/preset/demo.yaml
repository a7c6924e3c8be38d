# @package _global_
# Offline, and minutes on a CPU: a small backbone from scratch, beside its twin.
backbone:
  name: resnet18
model:
  pretrained: false
train:
  steps: 120 # a shorter run may end before it has learnt the textures
baseline: train
data:
  batch: 16 # with fewer pixels, copies of the weights would hide what the layer saves
