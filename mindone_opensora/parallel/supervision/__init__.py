"""Notices that a job of scripts/launch.sh is stuck or has failed, ends it, and starts it again. It needs no MindSpore.

Each rank has a `watcher` process, and each launch.sh becomes a `node` that runs the launcher. All report to the `hub`,
in the node that has the master's address, which reaches a `verdict` and answers with an order.
"""
