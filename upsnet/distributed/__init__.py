"""The processes of a job: how they find each other, exchange tensors, and end together when one fails.

`job.join` gives each its `ranks.Cluster`. An `engine.Engine` moves the tensors. All engines share the supervision:
the `watchdog` ends a rank that hangs, and the `heartbeat` carries one rank's failure to the others.
"""
