# DeepLabV3+: a decoder at stride 4 sharpens the edges
name: deeplab_plus
