# COCO 2017's stuff challenge: 91 stuff classes and "other", 118,287 training images.
defaults:
  - base_data
  - _self_

name: coco_stuff
root: datasets/coco_stuff
crop: 512
batch: 16
things: false # true: 171 classes
augment:
  - {name: HorizontalFlip, p: 0.5}
  - {name: ColorJitter, brightness: 0.25, contrast: 0.4, saturation: 0.4, hue: 0.05, p: 0.5}
