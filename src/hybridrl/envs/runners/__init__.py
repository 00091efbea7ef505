"""Environment runners, which step many episodes at once and return transitions."""
