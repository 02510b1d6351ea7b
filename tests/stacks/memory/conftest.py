import os

# Outside tests/stacks/cuda/run.sh there is no null GPU, and none of these tests is collected.
if "null-gpu" not in os.environ.get("LD_PRELOAD", ""):
    collect_ignore_glob = ["*"]
