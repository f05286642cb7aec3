"""PQ, AP and mIoU, streamed over a split and sharded over ranks."""

MEMORY_ADVICE = "Lower `test.size` or `test.max_instances`, or leave out `test.extra_sizes`."
