"""The training plan, the training loop and the trainers that drive it."""
