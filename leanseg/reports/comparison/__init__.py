"""The parts of `leanseg compare`. An arm is one set of settings, trained with several seeds."""
