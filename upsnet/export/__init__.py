"""Writing a model as one ONNX file, from pixels to id map.

The network is traced from the model's own modules (`tracing`). What depends on the image's size or on the number of
instances is written by hand, with `graph`: the `operators`, the `crops` and the `panoptic_head`. `exporter` joins them,
may turn the backbone into `int8`, and writes the file once it has passed the `check`.
"""
