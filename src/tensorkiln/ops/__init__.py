"""The core operators: each has its attributes, its type rule and its NumPy meaning. Private."""
