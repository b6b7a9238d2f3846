"""A real Ray driver that runs the code which a test sends it. It runs under any Ray's Python."""

import ast
import json
import os
import socket
import sys
import time
import traceback

import ray

MIB = 1 << 20


def evaluate(code, names):
    """Run statements, and return the value of the last if it is an expression."""
    tree = ast.parse(code)
    last = tree.body.pop() if isinstance(tree.body[-1], ast.Expr) else None
    exec(compile(tree, "<test>", "exec"), names)
    return last and eval(compile(ast.Expression(last.value), "<test>", "eval"), names)


class Puppet:
    def __init__(self):
        self.names = {"ray": ray, "os": os, "sys": sys, "time": time, "MIB": MIB, "held": []}

    def run(self, code, **given):
        self.names.update(given)
        return evaluate(code, self.names)

    def who(self):
        context = ray.get_runtime_context()
        return {
            "pid": os.getpid(),
            "actor_id": context.get_actor_id(),
            "node_id": context.get_node_id(),
        }

    def grow(self, mebibytes):
        self.names["held"].append(b"x" * (mebibytes * MIB))

    def step(self, seconds):
        time.sleep(seconds)

    def reset(self, seconds):
        time.sleep(seconds)


def actor(class_name, **options):
    """A Puppet of a class with the given name."""
    return ray.remote(type(class_name, (Puppet,), {})).options(num_cpus=0, **options).remote()


def main(port, options):
    context = ray.init(**options)
    names = {"ray": ray, "os": os, "sys": sys, "time": time, "MIB": MIB}
    names |= {"actor": actor, "Puppet": Puppet, "context": context}
    with socket.create_server(("127.0.0.1", port)) as server:
        while True:
            with server.accept()[0] as client, client.makefile("rw") as channel:
                if not (request := channel.readline()):
                    continue
                try:
                    answer = {"value": evaluate(json.loads(request), names)}
                except Exception:
                    answer = {"error": traceback.format_exc()}
                channel.write(json.dumps(answer, default=str) + "\n")


if __name__ == "__main__":
    main(int(sys.argv[1]), json.loads(sys.argv[2]))
