"""What the operators need from torch, a compiler and a driver."""
