"""Sampling, augmenting and loading training samples."""
