"""How `run` reaches every node of a cluster that was started without it.

Out: agent/carry.py asks carrier.py for a plan and a parcel, and adds them to the job's runtime
environment. The first worker on each node then starts courier.py, which runs node_watcher.py.

Back: each courier puts its watcher's updates into Ray's key-value store. On the driver's node,
lead.py copies them into an outbox folder, which followers.py reads from disk or by the dashboard.

- The plan is what every node is told of the run, and the parcel is this package as a zip file.
- A courier is the process on a node that speaks to Ray. The lead is that of the driver's node.
- The outbox is a folder with each node's latest update, and an index of the nodes.

Couriers are the only processes of ours that import Ray. They run on the job's Python, even 3.9.
"""
