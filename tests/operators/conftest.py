from tests.nms.fixtures import box_device, cpu_kernels, device, dirty_memory, instruction_set, seeded, set_threads  # noqa: F401
