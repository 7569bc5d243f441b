"""The folder that `tallyalloc run` puts on PYTHONPATH."""
