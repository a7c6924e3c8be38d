# Your own export, read as it is: see docs/custom-data.md. The values suit a few hundred images.
defaults:
  - base_custom
  - _self_

name: custom
crop: null
batch: 8
image_scale: auto
scale: [0.75, 1.5]
class_uniform: 0.5 # half of the crops are aimed at a class, so the rare ones are seen
augment: auto
