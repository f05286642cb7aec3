"""From a user's folder to training samples.

The `catalogue` asks the `formats` for the splits under a folder. A format reads a split into a `listing`, which is
stored as an `index`. `opening` makes a `split` of indexes and a model's classes, and `samples` augments its images.
"""
