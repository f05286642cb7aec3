"""From a user's folder to training samples.

`layouts` finds the label files, `coco` and `cityscapes` read them into one `index`, `splits` gives each image with its
id map, and `samples` augments them.
"""
