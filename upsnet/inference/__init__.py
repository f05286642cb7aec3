"""Running a trained model on images and videos, and drawing what it finds."""
