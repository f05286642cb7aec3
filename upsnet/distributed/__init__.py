"""The processes of a job: how they find each other, exchange tensors, and end together when one fails.

`launcher` tells how this process was started, and `job.join` gives it a `cluster.Cluster`, whose `engine.Engine` moves
the tensors. All engines share the supervision: the `watchdog` ends a rank that hangs, and `failure.Heartbeat` carries
one rank's failure to the others.
"""
