import os

if "DEVKIT_ONECCL" not in os.environ:  # run.sh sets it.
    collect_ignore_glob = ["test_*.py"]
