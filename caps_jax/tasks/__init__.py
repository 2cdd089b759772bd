"""What a network is trained to do. `task.py` has the interface."""
