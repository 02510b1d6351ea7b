import os

# Outside run.sh there is no null GPU, and none of these tests is collected.
if "null-gpu" not in os.environ.get("LD_PRELOAD", ""):
    collect_ignore_glob = ["*"]
else:
    os.environ |= {"CUDA_VISIBLE_DEVICES": "0,1,2,3", "NULL_GPU_FORK": "1"}
