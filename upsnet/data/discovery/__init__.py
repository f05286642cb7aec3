"""Working out what a data set's folder holds. All guessing from names and pixels is done here.

`discover` lists the folder as a `tree`. `recognition` looks for each tool's `layouts`, and by `pairing` for the images'
label files, among whose `label_kinds` it chooses. Split lists (`splits`) and the user's `named_paths` come next. Then
the `values`, `yolo_columns` and `class_names` are judged, and `accounting` explains the files that are left. The
`catalogue` chooses among the splits.
"""
