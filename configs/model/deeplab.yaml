# DeepLabV3
name: deeplab
