"""The offline buffer, the replay buffer, their mixture, and batch sampling."""
