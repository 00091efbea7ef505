"""The algorithms of the talk and the lecture, one per module. `hybridrl.theory` exports them."""
