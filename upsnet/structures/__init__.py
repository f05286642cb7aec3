"""The types that the other packages share. Only `batch` needs torch."""
