"""In-place activated batch norm below its modules: autograd, the passes, the back ends."""
