# Street scenes: 11 classes, 367 training images of 480×360.
defaults:
  - base_data
  - _self_

name: camvid
root: datasets/camvid
crop: 352
batch: 8
scale: [0.75, 1.5]
augment:
  - {name: HorizontalFlip, p: 0.5}
  - {name: RandomBrightnessContrast, brightness_limit: 0.2, contrast_limit: 0.2, p: 0.5}
