"""From a user's folder to training samples.

`discovery` makes a `description` of a folder. By it, one of the `formats` reads a split into a `listing`, which is
stored as an `index`. `opening` makes a `split` of indexes and a model's classes, and `dataset` samples its images.
"""
