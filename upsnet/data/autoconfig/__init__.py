"""Fitting the settings given as `auto` to the training data."""
