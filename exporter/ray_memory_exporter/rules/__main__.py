"""Print the rule file with the default thresholds."""

from ray_memory_exporter.rules import render

if __name__ == "__main__":
    print(render(), end="")
