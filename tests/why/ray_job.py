"""python ray_job.py actors|one|hook|rllib|saves FOLDER: a job that leaks, or whose saves grow."""

import os
import sys
import time

import ray

MIB = 1 << 20
STEP = MIB // 4


class Env:
    def __init__(self, leak):
        self.history, self.leak = [], leak

    def step(self):
        self.history.append(b"o" * self.leak)  # Env leaks
        time.sleep(0.05)
        return os.getpid()


class Trainer:
    def pid(self):
        return os.getpid()

    def save_checkpoint(self, mebibytes):
        state = b"s" * (mebibytes * MIB)
        time.sleep(0.5)
        return len(state)


def saves():
    trainer = ray.remote(Trainer).remote()
    print("pids", ray.get(trainer.pid.remote()), flush=True)
    for count in range(48):
        ray.get(trainer.save_checkpoint.remote(200 + 10 * count))
        time.sleep(1.5)


def step_for_ever(*actors):
    print("pids", *ray.get([actor.step.remote() for actor in actors]))
    while True:
        ray.get([actor.step.remote() for actor in actors])


def rllib():
    from gymnasium.envs.classic_control import CartPoleEnv
    from ray.rllib.algorithms.ppo import PPOConfig

    class Recording(CartPoleEnv):
        def __init__(self, config):
            super().__init__()
            self.frames, self.began = [], None

        def step(self, action):
            self.began = self.began or time.monotonic()
            while len(self.frames) < 24 * (time.monotonic() - self.began):
                self.frames.append(b"f" * STEP)  # Recording leaks
            time.sleep(0.01)
            return super().step(action)

    config = PPOConfig().environment(Recording).env_runners(num_env_runners=1)
    algorithm = config.training(train_batch_size_per_learner=200, num_epochs=1).build_algo()
    while True:
        algorithm.train()


def main(name, folder):
    options = {"num_cpus": 2, "object_store_memory": 100 * MIB, "include_dashboard": False}
    if name == "hook":
        import ray_memory_exporter

        options["runtime_env"] = {
            "py_modules": [ray_memory_exporter],
            "worker_process_setup_hook": "ray_memory_exporter.agent.start",
        }
    ray.init(_temp_dir=folder, **options)
    if name == "rllib":
        rllib()
    elif name == "saves":
        saves()
    else:
        leaks = (0, STEP // 4, STEP // 2, 2 * STEP) if name == "actors" else (STEP,)
        step_for_ever(*(ray.remote(num_cpus=0)(Env).remote(leak) for leak in leaks))


main(*sys.argv[1:])
