"""`tensorkiln batch`: a model run on every item of a folder or a table. `job.py` is the way in."""
