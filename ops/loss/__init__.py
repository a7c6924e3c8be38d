"""The fused losses and the fused argmax, with their back ends."""
