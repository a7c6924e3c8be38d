# The head of the In-Place ABN paper
name: deeplab_mapillary
output_stride: 8
