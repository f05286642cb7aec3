"""PQ, AP and mIoU, streamed over a split and sharded over ranks."""
