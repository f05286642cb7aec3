"""Training. `api` starts a run, `run` assembles it, and `loop` takes the steps.

Hooks act between steps on every rank: `reporting`, `stopping`, `saving` and `validation`. The `callbacks` only watch,
on the leader.
"""
