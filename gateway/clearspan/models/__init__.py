"""The three kinds of model (local, ensemble and remote), and the response cache."""
