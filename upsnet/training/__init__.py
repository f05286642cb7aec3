"""Training, in one process or on many ranks. Start reading at `run.py`, then `loop.py`."""
