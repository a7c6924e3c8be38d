"""Backbones: images in, three feature maps out."""
