data:
  name: custom
  root: ROOT
  download: false
  skip_bad: false
  crop: 32
  batch: 2
  workers: 0
  cache: auto
  scale: [0.75, 1.5]
  augment:
  - {name: HorizontalFlip, p: 0.5}
  - {name: RandomBrightnessContrast, brightness_limit: 0.2, contrast_limit: 0.2, p: 0.5}
  class_uniform: 0.5
  max_class_share: 1.0
  val_split: val
  coarse: false
  sbd: null
  things: false
  longer_side: null
  image_scale: 1.0
  layout: auto
  images: null
  masks: null
  mask_suffix: null
  classes: null
  first_value: null
  mask_values: auto
  ignore: []
  unlabelled: auto
  tolerance: 8
  soft_edges: false
  rotate_masks: false
  train: null
  val: null
  val_share: 0.2
  mean: null
  std: null
  bands: null
  pairs: null
  encoding: null
  resize_masks: false
model: {name: deeplab, output_stride: 16, pretrained: false, aux: false, dropout: 0.0,
  head_channels: 8, pooling_size: 84, arch: null, network: null}
backbone: {name: resnet18, frozen: false, source: leanseg}
bn: {name: inplace, frozen: false, activation: relu, activation_param: 0.01}
optim: {name: adamw, lr: 0.0002, head_multiplier: 5.0, weight_decay: 0.01, momentum: 0.8,
  power: 0.5, warmup_steps: 0, clip: 1.0, schedule: poly, classifier_gain: 5, beta2: 0.95}
loss: {fused: true, class_weights: null, smoothing: 0.0, dice: 1.0, aux_weight: 0.4,
  focal: 0.0, ohem: 0.0}
memory: {recompute: none, budget: null, lean: true}
train: {steps: 4, epochs: null, accumulate: 1, precision: fp32, device: auto, compile: false,
  validate_every: 100, checkpoint_every: 500, ema: 0.0, monitor: miou, patience: 0,
  recalibrate: 1}
fit: {prove: null, reserve: null}
compare:
  mode: same_settings
  arms: {}
  seeds: [0, 1, 2]
  ranks: 1
evaluate:
  scales: [1.0]
  flip: false
  longer_side: null
  tile: null
  overlap: 0.2
  split: val
  worst: 8
  match: names
predict:
  scales: [1.0]
  flip: false
  longer_side: null
  tile: null
  overlap: 0.2
  overlays: true
  ids: classes
  overwrite: false
  format: png
  probabilities: false
  threshold: null
export: {onnx: true}
baseline: train
seed: 0
out: run
resume: null
init: null
weights: null
input: null
overrides: [data=custom, data.root=ROOT, data.crop=32, data.batch=2, data.workers=0,
  backbone=resnet18, model.pretrained=false, model.head_channels=8, train.steps=4,
  train.precision=fp32, baseline=train, out=run]
from_python: []
