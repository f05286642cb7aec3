"""Training.

A run goes through these modules in order:

- `api` loads the config and joins the job.
- `run` opens the data, has `resume` find the `state` to start from, and at the end writes the model and the report.
- `loop` takes the steps. `step` computes the `gradients`, the `guard` judges them, and the `optimizer` applies them.
- `hooks` and `validation` act between the steps on every rank. `callbacks` only watch, on rank 0.

`folder`, `checkpoint`, `logs` and `bad_steps` hold the run's files.
"""
