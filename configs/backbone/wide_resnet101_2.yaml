name: wide_resnet101_2
