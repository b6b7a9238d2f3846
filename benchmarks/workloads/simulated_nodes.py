"""A job that plays many nodes: python simulated_nodes.py NODES SECONDS

It has real actors on the far node, and puts copies of that node's updates into Ray's store under
other names, at the pace of real couriers. All that follows is real: the lead, the dashboard, `run`.
"""

import json
import os
import sys
import time
import zlib

import ray

nodes, seconds = map(int, sys.argv[1:])
ray.init()
from _ray_memory_agent.plan import NAMESPACE, Plan, node_state, place  # noqa: E402

plan = Plan.decode(os.environ["RAY_MEMORY_EXPORTER_PLAN"])
gcs = ray._private.worker.global_worker.gcs_client
far = {"num_cpus": 0, "resources": {"far": 1}}
classes = [type(f"Class{n}", (), {"step": lambda _: len(b"x" * (20 << 20))}) for n in range(6)]
actors = [ray.remote(**far)(each).remote() for each in classes]
ray.get([each.step.remote() for each in actors])
reports, pace = [0] * nodes, max(5, int(0.3 * nodes))


def real_update():
    keys = gcs.internal_kv_keys(plan.key("report", ""), NAMESPACE)
    others = [key for key in keys if b"simulated" not in key and place().encode() not in key]
    return others and json.loads(zlib.decompress(gcs.internal_kv_get(others[0], NAMESPACE)))


def publish(number, update, state):
    name, node_id = f"simulated{number}", f"{number:056x}"
    if update:
        update["time"], reports[number] = time.time(), reports[number] + 1
        update["report"]["nodes"][0] |= {"node_id": node_id, "hostname": name}
        content = zlib.compress(json.dumps(update).encode(), 1)
        gcs.internal_kv_put(plan.key("report", name), content, True, NAMESPACE)
    value = node_state(node_id, name, state, report=reports[number], beat=time.time())
    gcs.internal_kv_put(plan.key("state", name), value, True, NAMESPACE)


for second in range(seconds):
    ray.get([each.step.remote() for each in actors])
    update = real_update()
    for number in range(nodes):
        publish(number, number % pace == second % pace and update, "watched")
    if second == pace + 5:
        print("ALL NODES REPORT", flush=True)
    if second == seconds - 10:  # The watchers are measured now, since they end with the job.
        print(f"LAST UPDATES of {len(json.dumps(update))} bytes", flush=True)
    time.sleep(1)
print("THE JOB ENDS", flush=True)
for number in range(nodes):
    publish(number, update, "finished")
