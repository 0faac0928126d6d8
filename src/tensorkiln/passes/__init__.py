"""Rewrites of graphs, as named rules. Private."""
