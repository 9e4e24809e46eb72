"""The fleet simulator: three replicas and a client with no rig, on one store, one virtual clock and one seed.

`app` is the rig that they run, `users` the load and `faults` the bad luck. All three write what they see into `notes`,
which `judge` reads at the end. `simulation` puts them together on the explorer's engine.
"""
