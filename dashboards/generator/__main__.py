"""`python -m dashboards.generator` renews the committed dashboards."""

from pathlib import Path

from dashboards.generator import files

if __name__ == "__main__":
    for name, text in files().items():
        (Path(__file__).parents[1] / name).write_text(text, encoding="utf-8")
