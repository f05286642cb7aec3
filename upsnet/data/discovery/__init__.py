"""Working out what a data set's folder holds."""
