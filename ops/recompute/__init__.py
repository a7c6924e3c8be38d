"""The engine that decides which tensors backward gets from memory, and which it makes again.

engine.py is the way in. recorder.py notes what a forward pass really ran, planner.py chooses what
to keep, and history.py makes the rest again. placed.py serves a layer that runs on its own.
"""
