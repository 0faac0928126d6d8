"""Differential testing of a backend: random programs, the answers that they may give, and shrinking."""
