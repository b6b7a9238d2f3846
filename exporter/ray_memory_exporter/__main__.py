import sys

from ray_memory_exporter.cli import main

sys.exit(main())
