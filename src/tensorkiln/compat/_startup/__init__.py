"""The folder that `tensorkiln exec` puts first in PYTHONPATH."""
