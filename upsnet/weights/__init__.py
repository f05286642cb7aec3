"""Model files, and the weights that training starts from."""
