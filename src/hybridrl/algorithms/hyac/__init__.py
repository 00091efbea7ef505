"""`deep-hyac`, the default learner for continuous actions on all but small tasks. Start with `learner.py`."""
