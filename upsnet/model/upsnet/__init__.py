"""UPSNet: its heads and their losses. Start with `network.py`."""
