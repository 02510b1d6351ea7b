#!/bin/bash
# Run this at each boot of a spot machine, of any vendor and size. docs/guides/cloud.md explains it.
#   examples/spot_job.sh s3://my-bucket/runs/one --spawn 8 --model llama-mini --data s3://my-bucket/corpus --stream --steps 20000
set -eu
url=$1
shift
# With exec, the SIGTERM of a shutdown reaches the job, which then saves and sends its step.
exec devkit pretrain --out "$url" --batch-size 48 --save-minutes 10 "$@"
