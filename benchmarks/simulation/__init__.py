"""The trace, the model servers and the agent of `throughput.py`."""
