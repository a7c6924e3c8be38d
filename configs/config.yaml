# Later entries win. Every key, with its default, is in leanseg/config/schema.py.
# A primary config of your own can list this one as base_config.
defaults:
  - schema
  - _self_
  - optional preset/base: ${data} # a data set's defaults that any group may change
  - model: null # DeepLabV3, unless the preset names another
  - bn: inplace
  - optim: adamw
  - data: demo
  - optional preset: ${data} # what a data set changes outside data.*
  - optional preset/optim: ${data}_${optim}
  - backbone: null # ResNet-50, unless the preset names another
  - optional preset/backbone: ${backbone}_${optim}
  - experiment: null
