"""The public entry points: train, resume, retrain, evaluate, collect, inspect and `Agent`."""
