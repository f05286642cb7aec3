"""Working out what a data set's folder holds. All guessing from names and pixels is done here.

`discover` lists the folder as a `tree`. It finds each tool's `layouts`, and by `pairing` the label files of the images,
of which it chooses among the `label_kinds`. It then finds the `splits`, judges what the `values` and `yolo_columns`
mean, and does the `accounting` for the files that are left. The `catalogue` chooses among the splits.
"""
