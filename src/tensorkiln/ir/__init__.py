"""The typed graph that every format is read into and every backend runs. Private."""
