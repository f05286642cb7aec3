from tests.nms.fixtures import box_device, dirty_memory, seeded  # noqa: F401
