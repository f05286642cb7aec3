"""The objects that watch a run on its leader: the logs, TensorBoard, the best model, and the user's own."""
