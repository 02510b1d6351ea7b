"""Runs in a bucket. A job trains in a working copy on local disks, which a thread sends to the bucket.

May import `checkpoint`, `report` and the lower layers.
"""
