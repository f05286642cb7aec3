"""Working through a large image in tiles."""
