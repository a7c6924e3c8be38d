# Mapillary Vistas: 65 classes, 18,000 training images of many sizes.
defaults:
  - base_data
  - _self_

name: vistas
root: datasets/vistas
crop: 768
batch: 4
longer_side: 2048
scale: [0.7, 2.0]
class_uniform: 1.0
augment:
  - {name: HorizontalFlip, p: 0.5}
  - {name: ColorJitter, brightness: 0.25, contrast: 0.4, saturation: 0.4, hue: 0.05, p: 0.5}
