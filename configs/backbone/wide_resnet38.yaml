name: wide_resnet38
