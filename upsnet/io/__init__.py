"""Reading and writing images, video and text. Nothing here needs torch."""
