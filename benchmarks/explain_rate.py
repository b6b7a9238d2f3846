"""How fast the live matcher and `explain` read a training log, and in how much memory.

The log is synthetic: a verl-like run's step lines, engine chatter, progress bars and sampled model
output, with a token overflow every 2,000 lines and a memory kill at its end.

    python benchmarks/explain_rate.py [--megabytes 1000]
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from ray_memory_exporter.logs.catalogue import builtin_signatures
from ray_memory_exporter.logs.matcher import Matcher

KILL = Path(__file__).resolve().parents[1] / "tests/explain/cases/env-actor-leak.log"
OVERFLOW = "WARNING 03-08 10:44:02 Input prompt (5120 tokens) is too long and exceeds limit of 4096"
WORDS = (
    "the a of to and is that we so let each total number answer first then if than more out memory"
    " length long larger greater maximum value error step check because it cost time sum for not"
)
METRICS = [
    f"{group}/{name}"
    for group in ("actor", "critic/score", "critic/rewards", "perf", "timing_s", "global_seqlen")
    for name in ("mean", "max", "min", "entropy", "max_memory_reserved_gb", "throughput", "kl")
] + ["response_length/clip_ratio", "prompt_length/clip_ratio"]
BLOCK = 1 << 20


def training_lines(count):
    rng = random.Random(0)
    for index in range(count):
        stamp = f"06-02 10:{index // 60 % 60:02}:{index % 60:02}"
        if index % 2000 == 1999:
            yield OVERFLOW
        elif index % 500 == 0:
            yield f"step:{index} - " + " - ".join(f"{m}:{rng.random():.3f}" for m in METRICS)
        elif index % 5 == 0:
            yield " ".join(rng.choices(WORDS.split(), k=rng.randint(10, 90)))
        elif index % 5 == 1:
            yield f"Processed prompts: {index % 100}%|███▍   | {index % 512}/512 [00:06<00:12]"
        else:
            yield (
                f"INFO {stamp} [loggers.py:123] Engine 000: Avg prompt throughput:"
                f" {rng.uniform(0, 9000):.1f} tokens/s, Running: {rng.randint(0, 256)} reqs,"
                f" GPU KV cache usage: {rng.uniform(0, 99):.1f}%, request {rng.getrandbits(64):x}"
            )


def as_block(lines):
    return "".join(f"{line}\n" for line in lines).encode()


def matcher_rate(block, megabytes):
    matcher = Matcher(builtin_signatures(), "worker")
    expected, rounds = block.count(OVERFLOW.encode()), max(1, megabytes * 10**6 // len(block))
    started = time.process_time()
    for _ in range(rounds):
        assert sum(hit.count for hit in matcher.scan(block)) == expected
    return rounds * len(block) / 1e6 / (time.process_time() - started)


def explain_cost(block, megabytes):
    """Megabytes per CPU-second and peak resident megabytes of the whole command, on a file."""
    with tempfile.NamedTemporaryFile() as file:
        while file.tell() < megabytes * 10**6:
            file.write(block)
        file.write(KILL.read_bytes())
        file.flush()
        argv = [Path(sys.executable).with_name("ray-memory-exporter"), "explain", file.name]
        with subprocess.Popen([*argv, "--json"], stdout=subprocess.PIPE) as process:
            verdict = json.load(process.stdout)
            usage = os.wait4(process.pid, 0)[2]
        assert (verdict["culprit_pid"], verdict["also"]) == (90412, ["token_overflow"]), verdict
        return file.tell() / 1e6 / (usage.ru_utime + usage.ru_stime), usage.ru_maxrss / 1e3


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--megabytes", type=int, default=1000)
    megabytes = parser.parse_args().megabytes
    lines = list(training_lines(8000))
    flood = as_block([OVERFLOW] * (BLOCK // len(OVERFLOW)))
    print(f"matcher, training log:        {matcher_rate(as_block(lines), megabytes):6.0f} MB/CPU-s")
    print(f"matcher, every line matching: {matcher_rate(flood, 20):6.0f} MB/CPU-s")
    driver = as_block(f"\x1b[36m(TaskRunner pid=51200)\x1b[0m {line}" for line in lines)
    rate, resident = explain_cost(driver, megabytes)
    print(f"explain, {megabytes} MB driver log:  {rate:6.0f} MB/CPU-s in {resident:.0f} MB")


if __name__ == "__main__":
    main()
